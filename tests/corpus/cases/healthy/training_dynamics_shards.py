"""Trains an entity linker with the Trainer and records each example's logits in shards for later data maps."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import StackDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

MIB = 1 << 20


class ShardWriter:
    def __init__(self, folder, shard_bytes):
        self.folder, self.shard_bytes = Path(folder), shard_bytes
        self.rows, self.nbytes, self.shards = [], 0, 0

    def write(self, **row):
        self.rows.append(row)
        self.nbytes += sum(value.nbytes for value in row.values() if torch.is_tensor(value))
        if self.nbytes >= self.shard_bytes:
            self.roll()

    def roll(self):
        torch.save(self.rows, self.folder / f"dynamics-{self.shards:04d}.pt")
        self.rows, self.nbytes, self.shards = [], 0, self.shards + 1


class DynamicsCallback(TrainerCallback):
    def on_train_begin(self, args, state, control, model=None, **kwargs):
        self.writer = ShardWriter(args.output_dir, shard_bytes=24 * MIB)

        def record(module, inputs, output):
            self.writer.write(step=state.global_step, logits=output.detach())

        self.handle = model.entities.register_forward_hook(record)

    def on_train_end(self, args, state, control, **kwargs):
        self.handle.remove()
        self.writer.roll()


class Linker(nn.Module):
    def __init__(self, entities=2048, width=12):
        super().__init__()
        self.mention = nn.EmbeddingBag(500, width)
        self.entities = nn.Linear(width, entities)

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.entities(self.mention(input_ids)), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = StackDataset(input_ids=torch.randint(500, (4000, 8)), labels=torch.randint(2048, (4000,)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=2,
        per_device_train_batch_size=16,
    )
    Trainer(model=Linker(), args=args, train_dataset=data, callbacks=[DynamicsCallback(), *hooks.hf()]).train()
