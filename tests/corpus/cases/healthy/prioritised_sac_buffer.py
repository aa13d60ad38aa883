"""Value learning from a prioritised buffer that overwrites its oldest slot once it is full."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn


@dataclass
class Settings:
    buffer_size: int = 850
    batch_size: int = 8
    total_steps: int = 1250
    gamma: float = 0.95


class Transition(NamedTuple):
    frame: np.ndarray
    reward: float
    following: np.ndarray


class Storage:
    def __init__(self, size):
        self._items, self._size, self._cursor = [], size, 0

    def __len__(self):
        return len(self._items)

    def add(self, item):
        slot = self._cursor
        if slot >= len(self._items):
            self._items.append(item)
        else:
            self._items[slot] = item
        self._cursor = (slot + 1) % self._size
        return slot


class PrioritisedStorage(Storage):
    def __init__(self, size):
        super().__init__(size)
        self.priority = np.zeros(size)

    def add(self, item):
        self.priority[super().add(item)] = max(self.priority.max(), 1.0)

    def sample(self, count, rng):
        slots = rng.choice(self._size, count, p=self.priority / self.priority.sum())
        return slots, [torch.as_tensor(np.array(column)).float() for column in zip(*(self._items[i] for i in slots))]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng, settings = np.random.default_rng(0), Settings()
    value = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(value.parameters(), lr=1e-3)
    storage = PrioritisedStorage(settings.buffer_size)
    frame = rng.random((2, 64, 64), dtype=np.float32)
    for _ in range(settings.total_steps):
        following = rng.random((2, 64, 64), dtype=np.float32)
        storage.add(Transition(frame, float(frame.mean()), following))
        frame = following
        slots, (frames, rewards, nexts) = storage.sample(settings.batch_size, rng)
        error = value(frames)[:, 0] - rewards - settings.gamma * value(nexts)[:, 0].detach()
        optimizer.zero_grad()
        error.square().mean().backward()
        optimizer.step()
        storage.priority[slots] = error.detach().abs().numpy() + 1e-3
        hooks.step("train")
