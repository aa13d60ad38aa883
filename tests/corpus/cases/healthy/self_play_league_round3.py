"""Self-play on a matrix game against a league of frozen past policies."""

import copy
import random
from dataclasses import dataclass

import torch
from torch import nn

MOVES = 16


@dataclass(eq=False)
class Opponent:
    policy: nn.Module
    rating: float = 0.0


class League:
    def __init__(self, seats):
        self.seats = seats
        self.members = []

    @property
    def crowded(self):
        return len(self.members) > self.seats

    def enrol(self, policy):
        frozen = copy.deepcopy(policy).requires_grad_(False)
        self.members.append(Opponent(frozen))
        if self.crowded:
            self.members.remove(min(self.members[:-1], key=lambda member: member.rating))

    def draw(self):
        return random.choice(self.members)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    payoff = torch.randn(MOVES, MOVES)
    payoff = payoff - payoff.T
    policy = nn.Sequential(nn.Linear(512, 448), nn.ReLU(), nn.Linear(448, MOVES), nn.Softmax(-1))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.05)
    league = League(seats=30)
    for game in range(1000):
        if game % 20 == 0:
            league.enrol(policy)
        opponent, board = league.draw(), torch.randn(4, 512)
        gain = ((policy(board) @ payoff) * opponent.policy(board)).sum(-1).mean()
        (-gain).backward()
        optimizer.step()
        optimizer.zero_grad()
        opponent.rating -= gain.item()
        hooks.step("train")
