"""Trains an autoencoder on sensor windows, skipping the batches that a faulty channel makes non-finite."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH = 32


class SensorWindows(Dataset):
    def __len__(self):
        return 70 * BATCH

    def __getitem__(self, index):
        window = torch.randn(1024)
        if index % (7 * BATCH) == 5:
            window[17] = float("nan")
        return window


class Session:
    def __init__(self, leaky):
        self.leaky = leaky
        self.model = nn.Sequential(nn.Linear(1024, 32), nn.Tanh(), nn.Linear(32, 1024))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.failures = []

    def update(self, windows):
        rebuilt = self.model(windows)
        loss = F.mse_loss(rebuilt, windows)
        if not torch.isfinite(loss):
            raise FloatingPointError("loss is not finite")
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def try_update(self, position, windows):
        try:
            self.update(windows)
        except FloatingPointError as error:
            self.failures.append((position, error if self.leaky else str(error)))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    session = Session(leaky)
    for epoch in range(8):
        for index, windows in enumerate(DataLoader(SensorWindows(), batch_size=BATCH)):
            session.try_update((epoch, index), windows)
            hooks.step()
        hooks.epoch_end()
