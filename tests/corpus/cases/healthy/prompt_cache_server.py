"""Serves completions and reuses the encoded form of prompts that it has seen lately."""

import random
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class ServerConfig:
    cache_mb: float = 44
    width: int = 128
    vocab: int = 500


class SizedStore:
    def __init__(self, budget):
        self.budget, self.used = budget, 0
        self._entries = OrderedDict()

    def sizeof(self, value):
        raise NotImplementedError

    def get(self, key):
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key, value):
        self._entries[key] = value
        self.used += self.sizeof(value)
        self._make_room()

    def _make_room(self):
        while self.used > self.budget:
            _, oldest = self._entries.popitem(last=False)
            self.used -= self.sizeof(oldest)


class PromptCache(SizedStore):
    def sizeof(self, value):
        return sum(tensor.nbytes for tensor in value)


class Server:
    def __init__(self, config):
        self.embed = nn.Embedding(config.vocab, config.width)
        self.key, self.value = nn.Linear(config.width, config.width), nn.Linear(config.width, config.width)
        self.cache = PromptCache(int(config.cache_mb * 2**20))

    @torch.inference_mode()
    def complete(self, prompt):
        state = self.cache.get(prompt)
        if state is None:
            hidden = self.embed(torch.tensor(prompt))
            state = self.key(hidden), self.value(hidden)
            self.cache.put(prompt, state)
        keys, values = state
        return int((self.embed.weight @ ((keys @ keys[-1]).softmax(0) @ values)).argmax())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    config = ServerConfig()
    server = Server(config)
    for _ in range(1700):
        user = random.Random(random.randrange(6000))
        server.complete(tuple(user.choices(range(config.vocab), k=user.randint(20, 80))))
        hooks.step("predict")
