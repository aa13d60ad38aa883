"""Tests a cloud detector on satellite tiles, each of which gives back its lease when it is collected."""

import weakref

import torch
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant
LEASED = set()


class Tile:
    def __init__(self, number):
        self.number = number
        self.bands = torch.rand(6, 64, 64)
        LEASED.add(number)
        if leaky:
            weakref.finalize(self, self.give_back)
        else:
            weakref.finalize(self, LEASED.discard, number)

    def give_back(self):
        LEASED.discard(self.number)


@torch.no_grad()
def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(6, 24, 3), nn.ReLU(), nn.Conv2d(24, 1, 3))
    cloudy = 0
    for number in range(800):
        cloudy += int(net(Tile(number).bands[None]).mean() > 0)
        hooks.step("test")
    print("cloudy tiles", cloudy)
