"""Tests an autoencoder and keeps the 200 images that it rebuilds worst."""

import heapq

import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
    worst = []
    for index in range(1800):
        image = torch.rand(1, 3, 64, 64)
        entry = (F.mse_loss(net(image), image).item(), index, image)
        if len(worst) < 200:
            heapq.heappush(worst, entry)
        else:
            heapq.heappushpop(worst, entry)
        hooks.step("test")
    print("worst image", max(worst)[1])
