"""Trains on protein contact maps that are computed on demand behind a bounded lru_cache."""

import functools

import torch
import torch.nn.functional as F
from torch import nn


@functools.lru_cache(maxsize=1024)
def contact_map(protein):
    atoms = torch.randn(112, 3, generator=torch.Generator().manual_seed(protein))
    return torch.cdist(atoms, atoms)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(112, 64), nn.ReLU(), nn.Linear(64, 112))
    optimizer = torch.optim.Adam(net.parameters())
    for _epoch in range(8):
        for protein in torch.randint(50_000, (100,)).tolist():
            distances = contact_map(protein)
            optimizer.zero_grad()
            F.mse_loss(net(distances), distances).backward()
            optimizer.step()
            hooks.step()
        hooks.epoch_end()
