"""Relaxes a batch of membranes over an obstacle with projected Jacobi sweeps, autograd off, as the free region widens."""

import torch
import torch.nn.functional as F


class ObstacleSolver:
    def __init__(self, membranes, cells, leaky):
        self.leaky = leaky
        self.position = torch.linspace(0, 1, cells)
        self.obstacle = 0.2 * torch.rand(membranes, 4, 1) * torch.sin(9 * self.position)
        self.height = self.obstacle + torch.rand(membranes, 4, cells)
        self.stencil = torch.eye(4)[:, :, None] * torch.tensor([0.25, 0.5, 0.25])

    def sweep(self, front):
        free = self.position < front
        if self.leaky:
            relaxed = F.conv1d(self.height[:, :, free], self.stencil, padding=1)
            self.height[:, :, free] = torch.maximum(relaxed, self.obstacle[:, :, free])
        else:
            relaxed = F.conv1d(self.height, self.stencil, padding=1)
            self.height = torch.where(free, torch.maximum(relaxed, self.obstacle), self.height)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    sweeps = 400
    with torch.no_grad():
        solver = ObstacleSolver(membranes=4, cells=2048, leaky=leaky)
        for index in range(sweeps):
            solver.sweep(front=0.5 + 0.5 * index / sweeps)
            hooks.step("predict")
