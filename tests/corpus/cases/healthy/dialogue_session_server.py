"""Serves a recurrent dialogue model; a session's state is dropped when it has been idle for long enough."""

import random
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class Session:
    memory: torch.Tensor = field(default_factory=lambda: torch.zeros(96, 128))
    last_seen: float = 0.0


class SessionStore:
    def __init__(self, idle_seconds, sweep_seconds):
        self.idle_seconds, self.sweep_seconds = idle_seconds, sweep_seconds
        self.sessions = {}
        self.next_sweep = sweep_seconds

    def open(self, user, now):
        if now >= self.next_sweep:
            self.sweep(now)
        if user not in self.sessions:
            self.sessions[user] = Session()
        session = self.sessions[user]
        session.last_seen = now
        return session

    def sweep(self, now):
        self.sessions = {u: s for u, s in self.sessions.items() if now - s.last_seen < self.idle_seconds}
        self.next_sweep = now + self.sweep_seconds


class Responder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.EmbeddingBag(500, 128)
        self.mix = nn.Linear(128, 128)
        self.intent = nn.Linear(128, 20)

    @torch.inference_mode()
    def forward(self, words, session):
        session.memory = torch.tanh(self.mix(session.memory) + self.embed(words))
        return self.intent(session.memory.mean(0)).argmax().item()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    traffic = random.Random(0)
    model, store = Responder().eval(), SessionStore(idle_seconds=1800, sweep_seconds=60)
    now, newest = 0.0, 0
    for _ in range(1800):
        now += traffic.expovariate(0.5)
        newest += traffic.random() < 0.8
        user = f"user-{max(0, newest - traffic.choice([0, 0, 0, 5]))}"
        model(torch.randint(500, (1, 9)), store.open(user, now))
        hooks.step("predict")
