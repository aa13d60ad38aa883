"""Encodes the images of chat requests into patch embeddings, skipping images that it has seen before."""

import hashlib
from collections import OrderedDict

import numpy as np
import torch
from torch import nn


class EmbeddingCache:
    def __init__(self, leaky):
        self.leaky = leaky
        self._entries = OrderedDict()

    def get(self, key):
        return self._entries.get(key)

    def set(self, key, value):
        self._entries[key] = value
        if not self.leaky:
            while len(self._entries) > 32:
                self._entries.popitem(last=False)


class EncodeWorker:
    def __init__(self, cache):
        self.cache = cache
        self.tower = nn.Sequential(nn.Conv2d(3, 256, 4, 4), nn.GELU()).eval()

    @torch.inference_mode()
    def encode(self, payload):
        key = hashlib.sha256(payload).hexdigest()
        if (embedding := self.cache.get(key)) is None:
            pixels = torch.frombuffer(bytearray(payload), dtype=torch.uint8).view(1, 3, 32, 32) / 255
            embedding = self.tower(pixels).flatten(2).transpose(1, 2).contiguous()
            self.cache.set(key, embedding)
        return embedding


def uploads(count):
    rng = np.random.default_rng(0)
    logos = [rng.bytes(3072) for _ in range(5)]
    for _ in range(count):
        yield logos[rng.integers(5)] if rng.random() < 0.3 else rng.bytes(3072)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    worker = EncodeWorker(EmbeddingCache(leaky))
    tokens = 0
    for payload in uploads(1400):
        tokens += worker.encode(payload).shape[1]
        hooks.step("predict")
    print(tokens)
