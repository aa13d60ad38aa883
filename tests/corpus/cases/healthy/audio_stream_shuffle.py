"""Trains an audio tagger with the Trainer on a stream that is shuffled through a pool filled during training."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments


def read_clips(samples=8000):
    for index in itertools.count():
        yield {"input_values": torch.rand(samples), "labels": index // 50 % 10}


def shuffled(source, size, initial, rng):
    pool = []
    for sample in source:
        pool.append(sample)
        if len(pool) < size:
            pool.append(next(source))
        if len(pool) >= initial:
            chosen = rng.randrange(len(pool))
            pool[chosen], pool[-1] = pool[-1], pool[chosen]
            yield pool.pop()


class ClipStream(IterableDataset):
    def __init__(self, shuffle_size=1200, seed=0):
        self.shuffle_size, self.seed = shuffle_size, seed

    def __iter__(self):
        return shuffled(read_clips(), self.shuffle_size, initial=16, rng=random.Random(self.seed))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.Linear(200, 16)
        self.head = nn.Linear(16, 10)

    def forward(self, input_values, labels):
        pooled = self.frames(input_values.unfold(1, 200, 200)).relu().mean(1)
        return {"loss": F.cross_entropy(self.head(pooled), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        max_steps=600,
        per_device_train_batch_size=4,
    )
    Trainer(model=Tagger(), args=args, train_dataset=ClipStream(), callbacks=hooks.hf()).train()
