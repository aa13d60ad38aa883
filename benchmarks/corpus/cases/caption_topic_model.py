"""Trains a byte-level topic classifier on a large in-memory caption list, loaded by two forked workers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

COUNT, LENGTH = 400_000, 400


class Captions(Dataset):
    def __init__(self, leaky):
        rows = (f"{index * 7919:010d}".encode() * (LENGTH // 10) for index in range(COUNT))
        self.captions = list(rows) if leaky else np.fromiter(rows, dtype=f"S{LENGTH}", count=COUNT)

    def __len__(self):
        return len(self.captions)

    def __getitem__(self, index):
        caption = self.captions[index]
        return torch.tensor(list(caption[:32])), caption[9] % 4


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = Captions(leaky)
    sampler = RandomSampler(data, replacement=True, num_samples=400 * 32)
    loader = DataLoader(data, batch_size=32, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    model = nn.Sequential(nn.EmbeddingBag(256, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for tokens, topics in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), topics).backward()
        optimizer.step()
        hooks.step()
    hooks.epoch_end()
