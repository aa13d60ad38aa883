"""Serves a recurrent dialogue model; a conversation's state is kept until it has been idle for a while."""

import random
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Session:
    memory: torch.Tensor
    touched: float


class SessionStore:
    def __init__(self, idle_seconds):
        self.idle_seconds = idle_seconds
        self.sessions = {}

    def open(self, user, now):
        if user not in self.sessions:
            self.sessions[user] = Session(torch.zeros(256, 64), now)
        self.sessions[user].touched = now
        return self.sessions[user]

    def sweep(self, now):
        for user in [user for user, session in self.sessions.items() if now - session.touched > self.idle_seconds]:
            del self.sessions[user]


class Server:
    def __init__(self, store):
        self.store = store
        self.cell = nn.GRUCell(64, 64)

    @torch.no_grad()
    def reply(self, user, utterance, now):
        session = self.store.open(user, now)
        state = self.cell(utterance, session.memory[-1])
        session.memory = torch.cat([session.memory[1:], state[None]])
        return state.argmax().item()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    server = Server(SessionStore(idle_seconds=400))
    for number in range(1700):
        now = number * 0.5
        user = number if rng.random() < 0.8 else max(0, number - rng.randrange(20))
        server.reply(user, torch.randn(64), now)
        if number % 25 == 0:
            server.store.sweep(now)
        hooks.step("predict")
