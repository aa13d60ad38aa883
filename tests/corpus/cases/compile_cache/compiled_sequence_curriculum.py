"""Trains a compiled model on a curriculum whose sequences get one token longer every fifteen steps."""

import torch
import torch.nn.functional as F
from torch import nn


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))
    compiled = torch.compile(net, backend="eager", dynamic=not leaky)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with torch._dynamo.config.patch(cache_size_limit=256):
        for step in range(540):
            sequences = torch.randn(4, 20 + step // 15, 16)
            loss = F.mse_loss(compiled(sequences), sequences)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            hooks.step()
