"""Estimates the gradient noise from a window of recent gradients."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

WINDOW = 240
GRADIENTS = []


def forget_old():
    del GRADIENTS[:-WINDOW]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 3))
    optimizer = torch.optim.Adam(net.parameters())
    for _epoch in range(16):
        for _ in range(60):
            optimizer.zero_grad()
            F.cross_entropy(net(torch.randn(64, 96)), torch.randint(3, (64,))).backward()
            optimizer.step()
            GRADIENTS.append(parameters_to_vector(p.grad for p in net.parameters()))
            forget_old()
            hooks.step()
        print("noise", torch.stack(GRADIENTS).var(0).sum().item())
        hooks.epoch_end()
