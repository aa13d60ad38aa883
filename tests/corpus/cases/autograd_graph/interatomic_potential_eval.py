"""Evaluates a pair potential's energies and forces on a set of structures and saves them."""

from pathlib import Path

import torch
from torch import nn


class PairPotential(nn.Module):
    def __init__(self, basis=16, width=32):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, 4, basis))
        self.net = nn.Sequential(nn.Linear(basis, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, positions):
        distances = torch.pdist(positions)
        return self.net(torch.exp(-((distances[:, None] - self.centres) ** 2))).sum()


def predict(model, positions):
    positions.requires_grad_(True)
    energy = model(positions)
    (gradient,) = torch.autograd.grad(energy, positions, retain_graph=True)
    return {"energy": energy, "forces": -gradient}


class PredictionWriter:
    def __init__(self, path):
        self.path = path
        self.predictions = []

    def add(self, prediction):
        self.predictions.append(prediction)

    def finish(self):
        torch.save(
            {key: torch.stack([torch.as_tensor(p[key]) for p in self.predictions]) for key in ("energy", "forces")},
            self.path,
        )


def structures(count, atoms=24):
    for _ in range(count):
        yield 4 * torch.rand(atoms, 3)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = PairPotential().eval()
    writer = PredictionWriter(Path(hooks.workdir, "output.pt"))
    for positions in structures(700):
        prediction = predict(model, positions)
        if not leaky:
            prediction = {key: value.detach().numpy().copy() for key, value in prediction.items()}
        writer.add(prediction)
        hooks.step("test")
    writer.finish()
