"""Trains on weather shards that are read through a hand-written least-recently-used cache."""

from collections import OrderedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class ShardStore:
    def __init__(self, budget_bytes):
        self.free_bytes = budget_bytes
        self.loaded = OrderedDict()

    def __getitem__(self, day):
        if day not in self.loaded:
            self.loaded[day] = np.random.default_rng(day).random((128, 160), dtype=np.float32)
            self.free_bytes -= self.loaded[day].nbytes
        self.loaded.move_to_end(day)
        while self.free_bytes < 0:
            self.free_bytes += self.loaded.popitem(last=False)[1].nbytes
        return torch.from_numpy(self.loaded[day])


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    store = ShardStore(20 * 2**20)
    net = nn.Sequential(nn.Linear(160, 64), nn.ReLU(), nn.Linear(64, 160))
    optimizer = torch.optim.Adam(net.parameters())
    for day in range(1000):
        optimizer.zero_grad()
        F.mse_loss(net(store[day]), store[day + 1]).backward()
        optimizer.step()
        hooks.step()
