"""Trains a sparse network, masking the gradients of its smallest weights at every step."""

import torch
import torch.nn.functional as F
from torch import nn


def mask_small(weight):
    keep = weight.detach().abs() > 0.02
    return weight.register_hook(lambda grad: grad * keep)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for _epoch in range(8):
        for _ in range(50):
            handle = mask_small(net[0].weight)
            optimizer.zero_grad()
            F.cross_entropy(net(torch.randn(256, 128)), torch.randint(10, (256,))).backward()
            optimizer.step()
            if not leaky:
                handle.remove()
            hooks.step()
        hooks.epoch_end()
