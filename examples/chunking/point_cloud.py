"""Inference in chunks: update a point cloud in place from each point's neighbourhood, within a memory budget."""

import torch
from torch import nn

from leakcb import chunked_apply


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.Sequential(nn.Linear(3, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 3))

    def forward(self, points, neighbours):
        return points + self.edge(neighbours - points[:, None]).mean(1)


model = Denoiser()
points = torch.randn(100_000, 3)
neighbours = points[:, None] + 0.01 * torch.randn(100_000, 16, 3)
sample = points[-100:].clone()

# Unsplit, each hidden layer would take 781 MiB. Gradients and dropout are off for this call only.
chunked_apply(model, points, neighbours, out=points, max_memory="64MiB", progress=True)

print(f"updated {len(points):,} points; the model is still in training mode: {model.training}")
print("same as unsplit:", torch.allclose(points[-100:], model.eval()(sample, neighbours[-100:]), atol=1e-5))
