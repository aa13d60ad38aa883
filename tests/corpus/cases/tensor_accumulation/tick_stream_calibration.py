"""Trains on a stream of market ticks, after a look at its first batches to choose a scale."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


def ticks(count):
    for _ in range(count):
        yield 50 * torch.randn(64, 200)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    preview, stream = itertools.tee(ticks(1200))
    scale = torch.cat(list(itertools.islice(preview, 3))).std()
    if not leaky:
        del preview
    net = nn.Sequential(nn.Linear(199, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.RMSprop(net.parameters(), lr=1e-3)
    for window in stream:
        window = window / scale
        optimizer.zero_grad()
        F.huber_loss(net(window[:, :-1]), window[:, -1:]).backward()
        optimizer.step()
        hooks.step()
