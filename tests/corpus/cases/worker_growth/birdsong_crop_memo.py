"""Classifies random crops of bird recordings, which persistent workers decode and memoise."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

leaky = True  # the scorer replaces every use of this switch by a constant


class Recordings(Dataset):
    def __init__(self):
        self.decoded = {}

    def __len__(self):
        return 320

    def decode(self, index, offset):
        return np.sin(np.arange(8000, dtype=np.float32) * (index + 1) * 1e-3 + offset)

    def __getitem__(self, index):
        key = (index, random.randrange(1_000_000))
        if leaky:
            if key not in self.decoded:
                self.decoded[key] = self.decode(*key)
            crop = self.decoded[key]
        else:
            crop = self.decode(*key)
        return torch.tensor(crop[::20]), index % 8


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Recordings(), batch_size=4, shuffle=True, **workers)
    net = nn.Sequential(nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, 8))
    optimizer = torch.optim.Adam(net.parameters())
    for _epoch in range(7):
        for crops, species in loader:
            optimizer.zero_grad()
            F.cross_entropy(net(crops), species).backward()
            optimizer.step()
            hooks.step()
        hooks.epoch_end()
