"""Trains a click-through model online and lowers the learning rate from the error of the latest impressions."""

from collections import deque

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Impressions(IterableDataset):
    def __iter__(self):
        for _ in range(4000):
            users, ads = torch.randint(200, (52,)), torch.randint(50, (52,))
            yield users, ads, ((users + ads) % 3 == 0).float()


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(200, 8)
        self.ads = nn.Embedding(50, 8)

    def forward(self, users, ads):
        return (self.users(users) * self.ads(ads)).sum(1)


class ErrorMeter:
    def __init__(self, window, leaky):
        self.window = window
        self.recent_errors = [] if leaky else deque(maxlen=window)

    def add(self, errors):
        self.recent_errors.extend(errors.tolist())

    def mean(self):
        return sum(self.recent_errors[-k] for k in range(1, self.window + 1)) / self.window


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = ClickModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=3)
    meter = ErrorMeter(1000, leaky)
    for step, (users, ads, clicked) in enumerate(DataLoader(Impressions(), batch_size=None), 1):
        errors = F.binary_cross_entropy_with_logits(model(users, ads), clicked, reduction="none")
        optimizer.zero_grad()
        errors.mean().backward()
        optimizer.step()
        meter.add(errors.detach())
        if step % 100 == 0:
            scheduler.step(meter.mean())
        hooks.step()
