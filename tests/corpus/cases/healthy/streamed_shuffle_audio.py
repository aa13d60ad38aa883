"""Trains a keyword spotter on an endless stream of clips, shuffled through a pool that fills while training starts."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments


def read_clips():
    for number in itertools.count():
        yield {"waveform": torch.randn(4000), "labels": number % 12}


def shuffled(source, bufsize, initial, rng):
    pool = []
    for sample in source:
        pool.append(sample)
        if len(pool) < bufsize:
            pool.extend(itertools.islice(source, 2))
        if len(pool) >= initial:
            index = rng.randrange(len(pool))
            pool[index], pool[-1] = pool[-1], pool[index]
            yield pool.pop()


class ClipStream(IterableDataset):
    def __init__(self, **shuffle_options):
        self.shuffle_options = shuffle_options

    def __iter__(self):
        return shuffled(read_clips(), rng=random.Random(0), **self.shuffle_options)


class KeywordSpotter(nn.Module):
    def __init__(self, words=12):
        super().__init__()
        self.frontend, self.classifier = nn.Conv1d(1, 16, 80, stride=40), nn.Linear(16, words)

    def forward(self, waveform, labels):
        logits = self.classifier(self.frontend(waveform.unsqueeze(1)).relu().mean(-1))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        max_steps=700,
        per_device_train_batch_size=4,
    )
    stream = ClipStream(bufsize=3000, initial=50)
    Trainer(model=KeywordSpotter(), args=args, train_dataset=stream, callbacks=hooks.hf()).train()
