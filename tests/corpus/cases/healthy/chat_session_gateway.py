"""Keeps each conversation's recurrent memory between turns and forgets conversations that have gone idle."""

import random
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Session:
    memory: torch.Tensor
    touched: float


class SessionTable:
    idle_seconds = 300
    sweep_seconds = 20

    def __init__(self, factory):
        self.factory, self.sessions, self.next_sweep = factory, {}, 0.0

    def open(self, key, now):
        if now >= self.next_sweep:
            self.sweep(now)
        if key not in self.sessions:
            self.sessions[key] = Session(self.factory(), now)
        session = self.sessions[key]
        session.touched = now
        return session

    def sweep(self, now):
        self.sessions = {key: s for key, s in self.sessions.items() if now - s.touched < self.idle_seconds}
        self.next_sweep = now + self.sweep_seconds


def traffic(count):
    now, newest = 0.0, 0
    for _ in range(count):
        now += random.expovariate(2.0)
        newest += random.random() < 0.8
        yield now, f"user-{newest - random.choice((0, 0, 0, 3))}", torch.randint(400, (16,))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    embed, mix = nn.Embedding(400, 128), nn.Linear(128, 128)
    table = SessionTable(lambda: torch.zeros(128, 128))
    for now, user, tokens in traffic(1600):
        session = table.open(user, now)
        with torch.no_grad():
            words = embed(tokens)
            session.memory = 0.9 * session.memory + mix(words).T @ words
            (words[-1] @ session.memory).argmax().item()
        hooks.step("predict")
