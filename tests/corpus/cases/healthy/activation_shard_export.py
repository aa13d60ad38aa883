"""Writes a language model's residual activations to disk in shards, for training a sparse autoencoder later."""

from collections import defaultdict
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2Model


class ShardWriter:
    def __init__(self, folder, shard_mib=36):
        self.folder, self.limit = Path(folder), shard_mib * 2**20
        self.pending = defaultdict(list)
        self.pending_bytes = self.shards = 0

    def add(self, name, tensor):
        self.pending[name].append(tensor)
        self.pending_bytes += tensor.nbytes
        if self.pending_bytes >= self.limit:
            self.flush()

    def flush(self):
        if self.pending:
            torch.save(dict(self.pending), self.folder / f"shard_{self.shards:03d}.pt")
            self.shards += 1
        self.pending, self.pending_bytes = defaultdict(list), 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.flush()


def tap(writer, name):
    def hook(module, inputs, output):
        writer.add(name, output.flatten(0, 1).half())

    return hook


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=48, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2Model(config).eval()
    with ShardWriter(hooks.workdir) as writer, torch.no_grad():
        for index, block in enumerate(model.h):
            block.mlp.c_fc.register_forward_hook(tap(writer, f"layer{index}"))
        for _ in range(900):
            model(torch.randint(256, (2, 48)), use_cache=False)
            hooks.step("predict")
