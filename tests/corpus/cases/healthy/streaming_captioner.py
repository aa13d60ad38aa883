"""Decodes an endless audio stream with attention over the first few frames and a long recent window."""

import torch
import torch.nn.functional as F
from torch import nn


class SinkCache:
    def __init__(self, sinks, window):
        self.sinks, self.window = sinks, window
        self.keys, self.values = {}, {}

    def _extend(self, past, new):
        joined = new if past is None else torch.cat([past, new], dim=-2)
        if joined.shape[-2] <= self.sinks + self.window:
            return joined
        return torch.cat([joined[..., : self.sinks, :], joined[..., -self.window :, :]], dim=-2)

    def update(self, layer, key, value):
        self.keys[layer] = self._extend(self.keys.get(layer), key)
        self.values[layer] = self._extend(self.values.get(layer), value)
        return self.keys[layer], self.values[layer]


class Block(nn.Module):
    def __init__(self, index, width, heads=4):
        super().__init__()
        self.index, self.heads = index, heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, frame, cache):
        query, key, value = self.qkv(self.norm(frame)).view(len(frame), 3 * self.heads, 1, -1).chunk(3, dim=1)
        key, value = cache.update(self.index, key, value)
        return frame + F.scaled_dot_product_attention(query, key, value).flatten(1)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    blocks = nn.ModuleList(Block(index, 128) for index in range(3)).eval()
    head = nn.Linear(128, 40)
    cache = SinkCache(sinks=4, window=420)
    spoken = 0
    with torch.no_grad():
        for _ in range(700):
            frame = torch.randn(4, 128)
            for block in blocks:
                frame = block(frame, cache)
            spoken += head(frame).argmax(-1).count_nonzero().item()
            hooks.step("predict")
    print(f"{spoken} symbols")
