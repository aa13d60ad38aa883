"""Fits a critic from camera observations held in a ring of preallocated arrays."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SPEC = {"pixels": ((9, 64, 64), np.uint8), "action": ((4,), np.float32), "reward": ((1,), np.float32)}


class Storage:
    def __init__(self, spec, capacity):
        self.arrays = {name: np.empty((capacity, *shape), dtype) for name, (shape, dtype) in spec.items()}
        self.capacity, self.cursor, self.full = capacity, 0, False

    def __len__(self):
        return self.capacity if self.full else self.cursor

    def add(self, **transition):
        for name, value in transition.items():
            np.copyto(self.arrays[name][self.cursor], value)
        self.cursor = (self.cursor + 1) % self.capacity
        self.full |= self.cursor == 0

    def sample(self, rng, count):
        rows = rng.integers(len(self), size=count)
        return {name: torch.as_tensor(array[rows]) for name, array in self.arrays.items()}


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(9, 4, 8, stride=8), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(256 + 4, 1)

    def forward(self, pixels, action):
        return self.head(torch.cat([self.encoder(pixels / 255), action], dim=1))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    storage, critic = Storage(SPEC, capacity=2000), Critic()
    optimizer = torch.optim.Adam(critic.parameters(), lr=3e-4)
    for _ in range(1000):
        action = rng.uniform(-1, 1, 4)
        storage.add(pixels=rng.integers(256, size=(9, 64, 64), dtype=np.uint8), action=action, reward=action.sum())
        batch = storage.sample(rng, 4)
        optimizer.zero_grad()
        F.mse_loss(critic(batch["pixels"], batch["action"]), batch["reward"]).backward()
        optimizer.step()
        hooks.step()
