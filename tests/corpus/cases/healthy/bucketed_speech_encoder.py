"""Trains an attention encoder under Accelerate on utterances padded to a multiple of four frames."""

import random

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

_BIASES = {}


def distance_bias(length, heads):
    key = (length, heads)
    if key not in _BIASES:
        positions = torch.arange(length)
        slopes = 2.0 ** -torch.arange(1, heads + 1)
        _BIASES[key] = -(positions[:, None] - positions).abs() * slopes[:, None, None]
    return _BIASES[key]


class Encoder(nn.Module):
    def __init__(self, mels=20, width=16, heads=4, phones=30):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(mels, 3 * width), nn.Linear(width, phones)

    def forward(self, frames):
        query, key, value = self.qkv(frames).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, distance_bias(frames.shape[1], self.heads)[None])
        return self.out(mixed.transpose(1, 2).flatten(2))


def pad_to_multiple(frames, multiple=4):
    return F.pad(frames, (0, 0, 0, -frames.shape[1] % multiple))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    accelerator, model = Accelerator(cpu=True), Encoder()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    durations = [int(random.triangular(61, 300, 90)) for _ in range(250)]
    for _ in range(3):
        for duration in durations:
            frames = pad_to_multiple(torch.randn(1, duration, 20))
            accelerator.backward(F.cross_entropy(model(frames)[0], torch.randint(30, (frames.shape[1],))))
            optimizer.step()
            optimizer.zero_grad()
            hooks.step()
        hooks.epoch_end()
