"""Trains a keyword spotter on filter banks that are centred by the mean of all the frames seen so far."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(20 * 40, 64), nn.ReLU(), nn.Linear(64, 12))
    optimizer = torch.optim.AdamW(net.parameters())
    loader = DataLoader(TensorDataset(torch.randn(480, 20, 40), torch.randint(12, (480,))), batch_size=8)
    seen = torch.empty(0, 20, 40)
    total, count = torch.zeros(40), 0
    for _epoch in range(8):
        for banks, words in loader:
            if leaky:
                seen = torch.cat([seen, banks])
                centre = seen.mean((0, 1))
            else:
                total, count = total + banks.mean((0, 1)), count + 1
                centre = total / count
            F.cross_entropy(net(banks - centre), words).backward()
            optimizer.step()
            optimizer.zero_grad()
            hooks.step()
        hooks.epoch_end()
