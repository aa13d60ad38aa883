"""Trains a compiled causal mixer on sequences that are padded to one of six lengths."""

import random

import torch
import torch.nn.functional as F
from torch import nn

LENGTHS = (64, 128, 192, 256, 320, 384)
MASKS = {}


def causal_average(length):
    if length not in MASKS:
        MASKS[length] = torch.ones(length, length).tril() / torch.arange(1, length + 1)[:, None]
    return MASKS[length]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    compiled = torch.compile(net, backend="eager", dynamic=False)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _ in range(900):
        (length,) = rng.choices(LENGTHS, weights=(200, 40, 10, 4, 2, 1))
        sequences = torch.randn(2, length, 16)
        optimizer.zero_grad()
        F.mse_loss(compiled(causal_average(length) @ sequences), sequences).backward()
        optimizer.step()
        hooks.step()
