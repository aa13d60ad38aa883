"""Exports a teacher's logits, writing a shard to disk every 300 batches."""

from pathlib import Path

import torch
from torch import nn


class ShardWriter:
    def __init__(self, folder):
        self.folder, self.waiting, self.written = Path(folder), [], 0

    def write(self, logits):
        self.waiting.append(logits)
        if len(self.waiting) == 300:
            self.flush()

    def flush(self):
        torch.save(torch.cat(self.waiting).half(), self.folder / f"shard-{self.written}.pt")
        self.written += 1
        self.waiting[:] = []


@torch.inference_mode()
def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(256, 768), nn.GELU(), nn.Linear(768, 400))
    writer = ShardWriter(hooks.workdir)
    for _ in range(1150):
        writer.write(teacher(torch.randn(32, 256)))
        hooks.step("predict")
    writer.flush()
