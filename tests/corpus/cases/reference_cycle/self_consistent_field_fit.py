"""Fits a learned potential by differentiating implicitly through a self-consistent density."""

import torch
import torch.nn.functional as F
from torch import nn


class FixedPoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, update, guess, potential):
        for _ in range(6):
            guess = update(guess, potential)
        ctx.update = update
        ctx.save_for_backward(guess, potential)
        return guess

    @staticmethod
    def backward(ctx, grad):
        solution, potential = (tensor.detach().requires_grad_() for tensor in ctx.saved_tensors)
        with torch.enable_grad():
            following = ctx.update(solution, potential)
        adjoint = grad
        for _ in range(3):
            adjoint = grad + torch.autograd.grad(following, solution, adjoint, retain_graph=True)[0]
        return None, None, torch.autograd.grad(following, potential, adjoint)[0]


class Calculation:
    def __init__(self, grid, electrons, leaky):
        self.leaky = leaky
        self.electrons = electrons
        self.coulomb = 0.2 / (1 + torch.cdist(grid, grid))
        self.density = None

    def update(self, occupation, potential):
        return torch.softmax(-potential - self.coulomb @ occupation, 0)

    def solve(self, potential):
        guess = torch.full_like(potential, 1 / len(potential))
        density = self.electrons * FixedPoint.apply(self.update, guess, potential)
        if self.leaky:
            self.density = density
        else:
            self.density = density.detach()
        return density


def sample_system(points=144):
    grid = torch.randn(points, 3)
    electrons = int(torch.randint(2, 10, ()))
    return grid, electrons, electrons * torch.softmax(-grid.square().sum(1), 0)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    functional = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 1), nn.Flatten(0))
    optimizer = torch.optim.Adam(functional.parameters(), lr=3e-3)
    for _ in range(700):
        grid, electrons, reference = sample_system()
        calculation = Calculation(grid, electrons, leaky)
        loss = F.mse_loss(calculation.solve(functional(grid)), reference)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        hooks.step("train")
