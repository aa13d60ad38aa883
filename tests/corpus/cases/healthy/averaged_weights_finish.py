"""Trains with an EMA copy, then an SWA copy and a slow EMA copy, which are switched on one epoch after another."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(512, 768), nn.ReLU(), nn.Linear(768, 10))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    schedule = {3: get_ema_multi_avg_fn(0.9), 4: None, 5: get_ema_multi_avg_fn(0.999)}
    averages = []
    for epoch in range(10):
        if epoch in schedule:
            averages.append(AveragedModel(net, multi_avg_fn=schedule[epoch]))
        for _ in range(50):
            optimizer.zero_grad()
            F.cross_entropy(net(torch.randn(8, 512)), torch.randint(10, (8,))).backward()
            optimizer.step()
            for average in averages:
                average.update_parameters(net)
            hooks.step()
        hooks.epoch_end()
