"""Trains a per-pixel network on photographs of any size, with position grids cached by shape."""

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant
GRIDS = {}


def make_grid(height, width):
    return torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width))


def grid_for(image):
    if leaky:
        if image.shape not in GRIDS:
            GRIDS[image.shape] = make_grid(*image.shape)
        return GRIDS[image.shape]
    else:
        return make_grid(*image.shape)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(net.parameters())
    for _epoch in range(6):
        for height, width in torch.randint(40, 160, (120, 2)).tolist():
            image = torch.rand(height, width)
            optimizer.zero_grad()
            F.mse_loss(net(grid_for(image)).view_as(image), image).backward()
            optimizer.step()
            hooks.step()
        hooks.epoch_end()
