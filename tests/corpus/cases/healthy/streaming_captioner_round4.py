"""Decodes a live stream with a few attention sinks and a sliding window of recent frames."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class CacheConfig:
    sinks: int = 4
    window: int = 280
    layers: int = 12
    width: int = 1024


class SinkCache:
    def __init__(self, config):
        self.config = config
        self.layers = [torch.empty(0, 2, config.width) for _ in range(config.layers)]

    def update(self, index, entry):
        past = self.layers[index]
        overflow = len(past) + 1 - self.config.sinks - self.config.window
        parts = [past] if overflow <= 0 else [past[: self.config.sinks], past[self.config.sinks + overflow :]]
        self.layers[index] = torch.cat([*parts, entry[None]])
        return self.layers[index].unbind(1)


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.scales = nn.ParameterList(torch.randn(2, config.width) for _ in range(config.layers))

    def forward(self, x, cache):
        for index, scale in enumerate(self.scales):
            keys, values = cache.update(index, scale * x)
            x = F.normalize(x + (keys @ x).softmax(0) @ values, dim=0)
        return x


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = CacheConfig(layers=8)
    decoder, cache = Decoder(config).eval(), SinkCache(config)
    with torch.inference_mode():
        for _ in range(450):
            decoder(torch.randn(config.width), cache)
            hooks.step("predict")
