"""A plain loop that adds the loss tensor to a running total.

python examples/plain_loop.py            # leaks
python examples/plain_loop.py --fixed    # the repair
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from leakcb import LeakMonitor


def train(monitor: LeakMonitor, *, fixed: bool) -> None:
    inputs = torch.randn(6400, 32)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    total = 0.0
    for _ in range(6):
        for x, y in monitor.watch(loader):
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if fixed:
                total += loss.item()
            else:
                total += loss
    print(f"mean loss {total / (6 * len(loader)):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--policy", default="warn", help="a preset or a YAML file")
    options = parser.parse_args()
    with LeakMonitor(options.policy) as monitor:
        train(monitor, fixed=options.fixed)
