"""Trains a flower classifier on images that are resized a little larger for each of the first epochs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    originals, labels = torch.rand(240, 3, 64, 64), torch.randint(5, (240,))
    net = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    optimizer = torch.optim.Adam(net.parameters())
    for epoch in range(12):
        resized = F.interpolate(originals, size=min(16 + 8 * epoch, 64))
        for images, targets in DataLoader(TensorDataset(resized, labels), batch_size=4, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(net(images), targets).backward()
            optimizer.step()
            hooks.step()
        hooks.epoch_end()
