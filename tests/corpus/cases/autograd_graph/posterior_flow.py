"""Fits a coupling flow to samples from a curved posterior."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class FlowConfig:
    features: int = 8
    hidden: int = 32
    blocks: int = 5
    steps: int = 420


class Transform(nn.Module):
    def forward(self, inputs):
        raise NotImplementedError


class Coupling(Transform):
    def __init__(self, features, hidden):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(features // 2, hidden), nn.Tanh(), nn.Linear(hidden, features))

    def forward(self, inputs):
        fixed, moved = inputs.chunk(2, dim=1)
        scale, shift = self.net(fixed).chunk(2, dim=1)
        scale = scale.tanh()
        return torch.cat([moved * scale.exp() + shift, fixed], dim=1), scale.sum(1)


class Standardise(Transform):
    def __init__(self, features, momentum=0.1):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_var", torch.ones(features))

    def forward(self, inputs):
        mean, var = self.running_mean, self.running_var
        if self.training:
            mean, var = inputs.mean(0), inputs.var(0)
            if self.leaky:
                self.running_mean.mul_(1 - self.momentum).add_(mean * self.momentum)
                self.running_var.mul_(1 - self.momentum).add_(var * self.momentum)
            else:
                self.running_mean.lerp_(mean.detach(), self.momentum)
                self.running_var.lerp_(var.detach(), self.momentum)
        return (inputs - mean) / (var + 1e-5).sqrt(), -0.5 * (var + 1e-5).log().sum()


class Flow(nn.Module):
    def __init__(self, config, leaky):
        super().__init__()
        self.transforms = nn.ModuleList()
        for _ in range(config.blocks):
            norm = Standardise(config.features)
            norm.leaky = leaky
            self.transforms.extend([Coupling(config.features, config.hidden), norm])

    def log_prob(self, points):
        volume = 0.0
        for transform in self.transforms:
            points, change = transform(points)
            volume = volume + change
        return volume - 0.5 * points.square().sum(1)


def draw(count, features):
    base = torch.randn(count, features)
    return base + 0.5 * base.roll(1, dims=1).square()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = FlowConfig()
    flow = Flow(config, leaky)
    optimizer = torch.optim.SGD(flow.parameters(), lr=1e-3)
    for _ in range(config.steps):
        loss = -flow.log_prob(draw(64, config.features)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        hooks.step("train")
