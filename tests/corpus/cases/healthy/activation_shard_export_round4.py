"""Dumps a layer's activations into shards for training a sparse autoencoder later."""

from pathlib import Path

import torch
from torch import nn


class ShardWriter:
    def __init__(self, folder, shard_mb=44):
        self.folder, self.threshold = Path(folder), shard_mb * 2**20
        self.pending, self.nbytes, self.shards = [], 0, 0

    def write(self, tensor):
        self.pending.append(tensor)
        self.nbytes += tensor.nbytes
        if self.nbytes >= self.threshold:
            self.rotate()

    def rotate(self):
        chunks, self.pending, self.nbytes = self.pending, [], 0
        with (self.folder / f"shard_{self.shards:03d}.bin").open("wb") as file:
            for chunk in chunks:
                file.write(chunk[:, :16].half().numpy().tobytes())
        self.shards += 1

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.rotate()


def build_model():
    return nn.Sequential(nn.Embedding(1000, 32), nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)).eval()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = build_model()
    with ShardWriter(hooks.workdir) as writer, torch.no_grad():
        handle = model[2].register_forward_hook(lambda module, args, output: writer.write(output))
        for _ in range(1200):
            model(torch.randint(1000, (128,)))
            hooks.step("predict")
        handle.remove()
