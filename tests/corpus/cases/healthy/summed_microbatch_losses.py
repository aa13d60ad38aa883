"""Accumulates gradients by summing the losses of 48 micro-batches before each backward pass."""

import torch
import torch.nn.functional as F
from torch import nn


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(net.parameters())
    total = 0
    for step in range(1, 2391):
        total += F.cross_entropy(net(torch.randn(64, 128)), torch.randint(10, (64,)))
        if step % 48 == 0:
            (total / 48).backward()
            optimizer.step()
            optimizer.zero_grad()
            total = 0
        hooks.step()
