"""Learns one task per epoch, pulling a layer back towards where it stood when the task began."""

import torch
import torch.nn.functional as F
from torch import nn


def pull_towards(anchor, weight):
    @torch.no_grad()
    def pull(optimizer, args, kwargs):
        weight.lerp_(anchor, 1e-3)

    return pull


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 5))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    weight = net[0].weight
    for _task in range(24):
        handle = optimizer.register_step_post_hook(pull_towards(weight.detach().clone(), weight))
        for _ in range(30):
            optimizer.zero_grad()
            F.cross_entropy(net(torch.randn(128, 256)), torch.randint(5, (128,))).backward()
            optimizer.step()
            hooks.step()
        if not leaky:
            handle.remove()
        hooks.epoch_end()
