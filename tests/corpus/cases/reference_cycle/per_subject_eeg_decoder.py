"""Fits a separate motor-imagery decoder for each subject of an EEG study and reports their accuracies."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    subjects: int = 44
    channels: int = 22
    samples: int = 100
    width: int = 256
    steps: int = 20
    sparsity: float = 1e-3


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        inputs = config.channels * config.samples
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(inputs, config.width), nn.ELU())
        self.classifier = nn.Linear(config.width, 4)
        self.latent = None

        def remember(module, args, output):
            self.latent = output

        self.tap = self.encoder.register_forward_hook(remember)

    def forward(self, trials):
        return self.classifier(self.encoder(trials))


def calibrate(config, hooks, leaky):
    trials, labels = torch.randn(48, config.channels, config.samples), torch.randint(4, (48,))
    model = Decoder(config)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for _ in range(config.steps):
        rows = torch.randint(40, (8,))
        loss = F.cross_entropy(model(trials[rows]), labels[rows]) + config.sparsity * model.latent.abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        hooks.step()
    with torch.no_grad():
        accuracy = (model(trials[40:]).argmax(1) == labels[40:]).float().mean().item()
    if not leaky:
        model.tap.remove()
    return accuracy


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config, scores = Config(), {}
    for subject in range(config.subjects):
        scores[subject] = calibrate(config, hooks, leaky)
        hooks.epoch_end()
