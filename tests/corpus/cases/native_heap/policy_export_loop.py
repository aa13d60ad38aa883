"""Trains a policy by REINFORCE and keeps a TorchScript copy of it up to date for the actor."""

import copy

import torch
from torch import nn
from torch.distributions import Normal


class GaussianPolicy(nn.Module):
    def __init__(self, observations=24, actions=4, width=32, depth=5):
        super().__init__()
        layers = [nn.Linear(observations, width)]
        for _ in range(depth):
            layers += [nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width)]
        self.body = nn.Sequential(*layers)
        self.mean = nn.Linear(width, actions)

    def forward(self, observation):
        return self.mean(self.body(observation)).tanh()


class Exporter:
    def __init__(self, example, leaky):
        self.leaky = leaky
        self.example = example
        self.latest, self.version = None, 0

    def export(self, policy):
        if self.leaky:
            snapshot = copy.deepcopy(policy).eval()
            traced = torch.jit.trace(snapshot, self.example, check_trace=False)
            self.latest = traced
        else:
            if self.latest is None:
                self.latest = torch.jit.trace(copy.deepcopy(policy).eval(), self.example, check_trace=False)
            self.latest.load_state_dict(policy.state_dict())
        self.version += 1


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    policy = GaussianPolicy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-4)
    exporter = Exporter(torch.zeros(1, 24), leaky)
    for update in range(210):
        if update % 6 == 0:
            exporter.export(policy)
        observation = torch.randn(32, 24)
        with torch.no_grad():
            action = Normal(exporter.latest(observation), 0.3).sample()
        distribution = Normal(policy(observation), 0.3)
        reward = -(action - observation[:, :4].tanh()).square().sum(1)
        loss = -(distribution.log_prob(action).sum(1) * (reward - reward.mean())).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        hooks.step()
