"""Collects the residual stream of a model into shards, for training a sparse autoencoder later."""

from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn


class ShardWriter:
    def __init__(self, folder, rows_per_shard):
        self.folder, self.rows_per_shard = Path(folder), rows_per_shard
        self.parts, self.rows, self.shards = [], 0, 0

    def write(self, block):
        self.parts.append(block)
        self.rows += len(block)
        if self.rows >= self.rows_per_shard:
            self.rotate()

    def rotate(self):
        parts, self.parts, self.rows = self.parts, [], 0
        if parts:
            torch.save(torch.cat(parts), self.folder / f"shard_{self.shards:04}.pt")
            self.shards += 1

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.rotate()


def tap(writer):
    def hook(module, inputs, output):
        writer.write(output.flatten(0, 1).half())

    return hook


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(1000, 192), nn.Linear(192, 192), nn.GELU(), nn.Linear(192, 32)).eval()
    with ExitStack() as stack:
        writer = stack.enter_context(ShardWriter(hooks.workdir, rows_per_shard=70_000))
        stack.enter_context(model[2].register_forward_hook(tap(writer)))
        stack.enter_context(torch.no_grad())
        for _ in range(1750):
            model(torch.randint(1000, (4, 32)))
            hooks.step("predict")
