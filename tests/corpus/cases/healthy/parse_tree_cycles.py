"""Trains on parse trees whose nodes point to their parents."""

import torch
import torch.nn.functional as F
from torch import nn


class Span:
    def __init__(self, depth, parent=None):
        self.parent = parent
        self.vector = None if depth else torch.randn(48)
        self.children = [Span(depth - 1, self) for _ in range(2 if depth else 0)]

    def leaves(self):
        return [leaf for child in self.children for leaf in child.leaves()] or [self.vector]


def sentence():
    return torch.stack(Span(3).leaves())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 48))
    optimizer = torch.optim.Adam(net.parameters())
    for _epoch in range(8):
        for _ in range(150):
            words = torch.cat([sentence() for _ in range(4)])
            optimizer.zero_grad()
            F.mse_loss(net(words), words).backward()
            optimizer.step()
            hooks.step()
        hooks.epoch_end()
