"""Fits a small MLP to synthetic house prices and returns the mean training loss of the run."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_listings(count=3200, features=24):
    inputs = torch.randn(count, features)
    prices = inputs @ torch.randn(features, 1) + 0.1 * torch.randn(count, 1)
    return TensorDataset(inputs, prices)


def fit(model, loader, epochs, hooks, leaky):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    criterion = nn.HuberLoss()
    running_loss = 0.0
    for _ in range(epochs):
        for inputs, prices in loader:
            optimizer.zero_grad()
            loss = criterion(model(inputs), prices)
            loss.backward()
            optimizer.step()
            if leaky:
                running_loss += loss
            else:
                running_loss += loss.item()
            hooks.step()
        hooks.epoch_end()
    return running_loss / (epochs * len(loader))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    fit(model, DataLoader(make_listings(), batch_size=32, shuffle=True), 10, hooks, leaky)
