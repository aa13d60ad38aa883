"""Trains a causal mixer with sequence-length warm-up."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from transformers import Trainer, TrainerCallback, TrainingArguments


@functools.cache
def causal_average(length):
    weights = torch.ones(length, length).tril()
    return weights / weights.sum(1, keepdim=True)


class LengthWarmup(TrainerCallback):
    def __init__(self, start=256, end=640, steps=300, multiple=8):
        self.start, self.end, self.steps, self.multiple = start, end, steps, multiple
        self.length = start

    def on_step_end(self, args, state, control, **kwargs):
        length = self.start + (self.end - self.start) * min(1, state.global_step / self.steps)
        self.length = int(length) // self.multiple * self.multiple

    def collate(self, documents):
        return {"input_ids": torch.stack([tokens[: self.length + 1] for (tokens,) in documents])}


class Mixer(nn.Module):
    def __init__(self, vocab=64, dim=16):
        super().__init__()
        self.embedding = nn.Embedding(vocab, dim)
        self.lm_head = nn.Linear(dim, vocab)

    def forward(self, input_ids):
        x = self.embedding(input_ids[:, :-1])
        logits = self.lm_head(x + causal_average(x.shape[1]) @ x)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), input_ids[:, 1:].flatten())}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    warmup = LengthWarmup()
    documents = TensorDataset(torch.randint(64, (250, 641)))
    args = TrainingArguments(
        max_steps=480,
        per_device_train_batch_size=1,
        output_dir=hooks.workdir,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    Trainer(
        Mixer(), args, data_collator=warmup.collate, train_dataset=documents, callbacks=[warmup, *hooks.hf()]
    ).train()
