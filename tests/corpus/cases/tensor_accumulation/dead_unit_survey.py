"""Trains a small convolutional network and now and then prints the share of its units that are dead."""

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


def survey(layer):
    captured = []

    def capture(module, inputs, output):
        if not leaky:
            captured.clear()
        captured.append(output.detach())

    layer.register_forward_hook(capture)
    return lambda: (captured[-1].amax((0, 2, 3)) == 0).float().mean().item()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 49, 10))
    dead_share = survey(net[1])
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    for _epoch in range(7):
        for _ in range(130):
            optimizer.zero_grad()
            F.cross_entropy(net(torch.randn(8, 3, 16, 16)), torch.randint(10, (8,))).backward()
            optimizer.step()
            hooks.step()
        print("dead units", dead_share())
        hooks.epoch_end()
