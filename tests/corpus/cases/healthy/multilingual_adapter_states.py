"""Trains one adapter per language, the languages taking turns, under a single optimizer."""

import torch
import torch.nn.functional as F
from torch import nn


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    shared = nn.Linear(64, 256)
    adapters = nn.ModuleList(nn.Linear(256, 256) for _ in range(32))
    optimizer = torch.optim.AdamW([*shared.parameters(), *adapters.parameters()], amsgrad=True)
    for adapter in adapters:
        for _ in range(25):
            hidden = shared(torch.randn(16, 64))
            optimizer.zero_grad()
            F.mse_loss(adapter(hidden), hidden.detach()).backward()
            optimizer.step()
            hooks.step()
