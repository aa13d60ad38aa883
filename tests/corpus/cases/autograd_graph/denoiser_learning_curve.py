"""Trains a denoiser and keeps one validation loss per epoch for a learning curve."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


def validate(net, batches, hooks):
    total = 0
    for clean in batches:
        error = F.mse_loss(net(clean + 0.1 * torch.randn_like(clean)), clean)
        total = total + (error if leaky else error.item())
        hooks.step("val")
    return total / len(batches)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))
    optimizer = torch.optim.Adam(net.parameters())
    training, held_out = torch.randn(1280, 128).split(32), torch.randn(640, 128).split(64)
    curves = SimpleNamespace(validation=[])
    for _epoch in range(18):
        for clean in training:
            optimizer.zero_grad()
            F.mse_loss(net(clean + 0.1 * torch.randn_like(clean)), clean).backward()
            optimizer.step()
            hooks.step()
        curves.validation.append(validate(net, held_out, hooks))
        hooks.epoch_end()
