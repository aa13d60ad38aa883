"""Trains a policy against a league of its own earlier versions."""

import copy
import heapq
import random
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributions import Categorical


@dataclass(order=True)
class Opponent:
    rating: float
    policy: nn.Module = field(compare=False)


class League:
    def __init__(self, **options):
        self.options = {"seats": 16, **options}
        self.members = []

    def enrol(self, policy, rating):
        frozen = copy.deepcopy(policy).requires_grad_(False)
        frozen.zero_grad()
        full = len(self.members) >= self.options["seats"]
        push = heapq.heappushpop if full else heapq.heappush
        push(self.members, Opponent(rating, frozen))

    def draw(self):
        return random.choice(self.members).policy


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    policy = nn.Sequential(nn.Linear(64, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 3))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    league, rating = League(seats=48), 1000.0
    for game in range(1200):
        if game % 15 == 0:
            league.enrol(policy, rating)
        boards = torch.randn(8, 64)
        ours = Categorical(logits=policy(boards))
        moves, replies = ours.sample(), league.draw()(-boards).argmax(1)
        reward = ((moves - replies + 1) % 3 - 1).float()
        optimizer.zero_grad()
        (-(ours.log_prob(moves) * reward).mean()).backward()
        optimizer.step()
        rating += 16 * reward.mean().item()
        hooks.step()
