"""Trains one head per market on a shared trunk, as the markets are rolled out one after another."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Rollout:
    markets: int = 64
    days_between: int = 8
    days: int = 1000

    def pick(self, day, rng):
        newest = day // self.days_between
        return (
            newest
            if newest < self.markets and day % self.days_between == 0
            else rng.randrange(min(newest + 1, self.markets))
        )


class MarketModel(nn.Module):
    def __init__(self, markets, items=640):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(32, 96), nn.ReLU())
        self.heads = nn.ModuleDict({f"market{number}": nn.Linear(96, items) for number in range(markets)})

    def forward(self, users, market):
        return self.heads[f"market{market}"](self.trunk(users))


def clicks(batch_size=8):
    return torch.randn(batch_size, 32), torch.randint(640, (batch_size,))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng, rollout = random.Random(0), Rollout()
    model = MarketModel(rollout.markets)
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    for day in range(rollout.days):
        users, items = clicks()
        update(optimizer, F.cross_entropy(model(users, rollout.pick(day, rng)), items))
        hooks.step()
