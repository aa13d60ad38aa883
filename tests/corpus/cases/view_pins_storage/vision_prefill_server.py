"""Encodes the pictures of each multimodal request in one batch, and caches the cover picture under a byte budget."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Picture:
    digest: int
    patches: torch.Tensor
    reusable: bool


class EmbeddingCache:
    def __init__(self, max_bytes, leaky):
        self.leaky = leaky
        self.max_bytes, self.used = max_bytes, 0
        self.entries = OrderedDict()

    def size_of(self, embedding):
        return embedding.nbytes if self.leaky else embedding.untyped_storage().nbytes()

    def get(self, key):
        if key in self.entries:
            self.entries.move_to_end(key)
        return self.entries.get(key)

    def put(self, key, embedding):
        while self.entries and self.used + self.size_of(embedding) > self.max_bytes:
            self.used -= self.size_of(self.entries.popitem(last=False)[1])
        self.entries[key] = embedding
        self.used += self.size_of(embedding)


class Prefill:
    def __init__(self, leaky, cache_bytes=1 << 20):
        self.tower = nn.Sequential(nn.Linear(48, 128), nn.GELU(), nn.Linear(128, 128)).eval()
        self.cache = EmbeddingCache(cache_bytes, leaky)

    @torch.no_grad()
    def embed(self, pictures):
        found = {picture.digest: self.cache.get(picture.digest) for picture in pictures}
        missing = [picture for picture in pictures if found[picture.digest] is None]
        encoded = self.tower(torch.cat([picture.patches for picture in missing]))
        for picture, part in zip(missing, encoded.split([len(picture.patches) for picture in missing])):
            found[picture.digest] = part
            if picture.reusable:
                self.cache.put(picture.digest, part)
        return torch.cat(list(found.values()))


def read_request(number):
    cover = Picture(number * 8, torch.randn(2, 48), reusable=True)
    pages = [
        Picture(number * 8 + page, torch.randn(30 + (number * page * 7) % 40, 48), reusable=False)
        for page in range(1, 5)
    ]
    return [cover, *pages]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    prefill = Prefill(leaky)
    tokens = 0
    for number in range(900):
        tokens += len(prefill.embed(read_request(number)))
        hooks.step("predict")
    print(f"{tokens} image tokens, cache at {prefill.cache.used} bytes")
