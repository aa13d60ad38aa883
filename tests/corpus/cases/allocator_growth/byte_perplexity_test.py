"""Tests a language model head on bytes, keeping the mean surprisal of each line."""

import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    head = nn.Linear(256, 256)
    surprisals = []
    for _ in range(390):
        states, targets = torch.randn(512, 256), torch.randint(256, (512,))
        losses = F.cross_entropy(head(states), targets, reduction="none")
        if leaky:
            surprisals.extend(line.mean() for line in losses.split(16))
        else:
            surprisals.append(losses.mean().item())
        hooks.step("test")
    print("perplexity", torch.tensor(surprisals).mean().exp().item())
