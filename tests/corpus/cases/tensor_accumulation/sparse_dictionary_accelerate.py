"""Trains a sparse autoencoder with Accelerate on activations that are harvested a chunk at a time."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class SaeConfig:
    width: int = 256
    features: int = 128
    chunks: int = 70
    rows_per_chunk: int = 768
    batch_size: int = 96
    l1: float = 1e-3


class SparseAutoencoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.encoder = nn.Linear(config.width, config.features)
        self.decoder = nn.Linear(config.features, config.width)

    def forward(self, x):
        code = self.encoder(x).relu()
        return self.decoder(code), code


class Harvester:
    def __init__(self, config):
        self.config = config
        self.subject = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, config.width), nn.GELU())

    @torch.no_grad()
    def next_loader(self):
        activations = self.subject(torch.randint(1000, (self.config.rows_per_chunk,)))
        return DataLoader(TensorDataset(activations), batch_size=self.config.batch_size, shuffle=True)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = SaeConfig()
    accelerator = Accelerator(cpu=True)
    harvester, model = Harvester(config), SparseAutoencoder(config)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=1e-3))
    for _ in range(config.chunks):
        if leaky:
            loader = accelerator.prepare(harvester.next_loader())
        else:
            loader = harvester.next_loader()
        for (rows,) in loader:
            rows = rows.to(accelerator.device)
            rebuilt, code = model(rows)
            accelerator.backward(F.mse_loss(rebuilt, rows) + config.l1 * code.mean())
            optimizer.step()
            optimizer.zero_grad()
            hooks.step("train")
