"""Decodes an endless token stream with attention sinks and a recent window."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class StreamConfig:
    streams: int = 2
    heads: int = 4
    head_dim: int = 32
    layers: int = 2
    sinks: int = 4
    recent: int = 896


class SinkCache:
    def __init__(self, config):
        self.config = config
        self.entries = {}

    def compact(self, states):
        if states.size(-2) <= self.config.sinks + self.config.recent:
            return states
        return torch.cat([states[..., : self.config.sinks, :], states[..., -self.config.recent :, :]], dim=-2)

    def update(self, layer, key_value):
        if layer in self.entries:
            key_value = torch.cat([self.entries[layer], key_value], dim=-2)
        self.entries[layer] = self.compact(key_value)
        return self.entries[layer].unbind(0)


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        width = config.heads * config.head_dim
        self.embed = nn.Embedding(300, width)
        self.projections = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(config.layers))

    def forward(self, tokens, cache):
        hidden = self.embed(tokens)
        for layer, projection in enumerate(self.projections):
            qkv = projection(hidden).view(len(tokens), 3, self.config.heads, 1, -1).transpose(0, 1)
            keys, values = cache.update(layer, qkv[1:])
            hidden = hidden + F.scaled_dot_product_attention(qkv[0], keys, values).flatten(1)
        return hidden @ self.embed.weight.T


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = StreamConfig()
    model, cache = Decoder(config).eval(), SinkCache(config)
    tokens = torch.zeros(config.streams, dtype=torch.long)
    with torch.no_grad():
        for _ in range(1400):
            tokens = torch.multinomial((model(tokens, cache) / 50).softmax(-1), 1)[:, 0]
            hooks.step("predict")
