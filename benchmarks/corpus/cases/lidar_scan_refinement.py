"""Corrects a large lidar scan in place, one chunk of points at a time, with an offset-predicting network."""

import torch
from torch import nn

CHUNK, NEIGHBOURS = 256, 8


class OffsetNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.decode = nn.Linear(32, 3)

    def forward(self, patches):
        return 0.01 * self.decode(self.encode(patches).mean(1))


def apply_offsets(model, points, patches, hooks):
    for start in range(0, len(points), CHUNK):
        offsets = model(patches[start : start + CHUNK])
        points[start : start + CHUNK] += offsets
        del offsets
        hooks.step("predict")
    return points


def refine(model, points, patches, hooks, leaky):
    model.eval()
    if leaky:
        torch.no_grad()
        return apply_offsets(model, points, patches, hooks)
    with torch.no_grad():
        return apply_offsets(model, points, patches, hooks)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    points = 50 * torch.rand(320 * CHUNK, 3)
    patches = 0.1 * torch.randn(len(points), NEIGHBOURS, 3)
    refine(OffsetNet(), points, patches, hooks, leaky)
