"""Trains a frame denoiser on utterances of many lengths, padded to buckets, with sinusoidal position tables."""

import functools
import math
import random

import torch
import torch.nn.functional as F
from torch import nn

BUCKET, LONGEST, WIDTH = 8, 768, 256


@functools.cache
def position_table(length, width):
    angles = torch.linspace(0, 1, length)[:, None] * torch.logspace(0, 3, width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def pad_to_bucket(frames):
    length = BUCKET * math.ceil(len(frames) / BUCKET)
    return F.pad(frames, (0, 0, 0, length - len(frames)))


class Denoiser(nn.Module):
    def __init__(self, mels=16):
        super().__init__()
        self.position = nn.Linear(WIDTH, mels, bias=False)
        self.mix = nn.Linear(mels, mels)

    def forward(self, frames):
        return self.mix(frames + self.position(position_table(len(frames), WIDTH)))


def utterances(count):
    rng = random.Random(0)
    for _ in range(count):
        yield torch.randn(int(rng.triangular(1, LONGEST, 120)), 16)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters())
    for clean in map(pad_to_bucket, utterances(1000)):
        loss = F.l1_loss(model(clean + 0.2 * torch.randn_like(clean)), clean)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()
        hooks.step("train")
