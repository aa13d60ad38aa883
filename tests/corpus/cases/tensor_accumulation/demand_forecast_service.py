"""Answers forecast requests: each request's table becomes a window dataset that the model predicts from."""

import functools

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

COLUMNS = ("volume", "price", "discount", "temperature")


class SeriesWindows(Dataset):
    def __init__(self, frame, encoder_length, leaky):
        self.leaky = leaky
        self.data = {name: torch.tensor(values, dtype=torch.float32) for name, values in frame.items()}
        self.encoder_length = encoder_length

    def __len__(self):
        return len(self.data["volume"])

    def fit_scaler(self, name):
        return self.data[name].mean().item(), self.data[name].std().item()

    @functools.lru_cache(maxsize=None)
    def get_scaler(self, name):
        return self.fit_scaler(name)

    def __getitem__(self, store):
        columns = []
        for name in COLUMNS:
            center, scale = self.get_scaler(name) if self.leaky else self.fit_scaler(name)
            columns.append((self.data[name][store, -self.encoder_length :] - center) / scale)
        return torch.stack(columns, dim=-1)


class Forecaster(nn.Module):
    def __init__(self, leaky, encoder_length=28, horizon=7):
        super().__init__()
        self.leaky, self.encoder_length = leaky, encoder_length
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(encoder_length * len(COLUMNS), 96), nn.ELU(), nn.Linear(96, horizon)
        )

    @torch.no_grad()
    def predict(self, frame):
        windows = SeriesWindows(frame, self.encoder_length, self.leaky)
        return torch.cat([self.net(batch) for batch in DataLoader(windows, batch_size=8)]).tolist()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = Forecaster(leaky).eval()
    for _ in range(800):
        stores = rng.integers(2, 7)
        model.predict({name: rng.random((stores, 1095)) for name in COLUMNS})
        hooks.step("predict")
