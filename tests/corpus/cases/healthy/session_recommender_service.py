"""Serves next-item suggestions from per-visitor session state that expires after a quiet spell."""

import heapq
import random
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Session:
    memory: torch.Tensor
    deadline: float


class SessionStore:
    def __init__(self, ttl_seconds):
        self.ttl = ttl_seconds
        self.sessions = {}
        self.deadlines = []

    def touch(self, visitor, now, factory):
        if visitor not in self.sessions:
            self.sessions[visitor] = Session(factory(), now)
        session = self.sessions[visitor]
        session.deadline = now + self.ttl
        heapq.heappush(self.deadlines, (session.deadline, visitor))
        return session

    def sweep(self, now):
        while self.deadlines and self.deadlines[0][0] <= now:
            deadline, visitor = heapq.heappop(self.deadlines)
            if self.sessions[visitor].deadline == deadline:
                del self.sessions[visitor]


class Recommender(nn.Module):
    def __init__(self, items=500, width=128, slots=128):
        super().__init__()
        self.items = nn.Embedding(items, width)
        self.initial = nn.Parameter(torch.randn(slots, width))

    def forward(self, item, memory):
        query = self.items.weight[item]
        attention = (memory @ query).softmax(0)
        memory.addr_(attention, query, alpha=0.1)
        return (self.items.weight @ (attention @ memory)).topk(5).indices.tolist()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    model, store = Recommender().eval(), SessionStore(ttl_seconds=1400)
    with torch.inference_mode():
        for tick in range(1800):
            now = 2.0 * tick
            visitor = tick if rng.random() < 0.8 else max(0, tick - rng.randrange(40))
            session = store.touch(f"visitor-{visitor}", now, model.initial.clone)
            model(rng.randrange(500), session.memory)
            store.sweep(now)
            hooks.step("predict")
