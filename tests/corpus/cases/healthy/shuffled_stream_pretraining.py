"""Pretrains a frame autoencoder from an endless stream through a shuffle buffer that starts small."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments


def read_shards():
    while True:
        yield {"frames": torch.randn(64, 80)}


def shuffled(source, bufsize, rng):
    buffer = []
    for sample in source:
        buffer.append(sample)
        if len(buffer) < bufsize:
            buffer.append(next(source))
        pick = rng.randrange(len(buffer))
        buffer[pick], buffer[-1] = buffer[-1], buffer[pick]
        yield buffer.pop()


class SpeechStream(IterableDataset):
    def __init__(self, shuffle_size):
        self.shuffle_size = shuffle_size

    def __iter__(self):
        return shuffled(read_shards(), self.shuffle_size, random.Random(0))


class FrameAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(80, 16), nn.GELU(), nn.Linear(16, 80))

    def forward(self, frames):
        return {"loss": F.mse_loss(self.net(frames), frames)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    args = TrainingArguments(
        max_steps=700,
        per_device_train_batch_size=4,
        output_dir=hooks.workdir,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    Trainer(FrameAutoencoder(), args, train_dataset=SpeechStream(1700), callbacks=hooks.hf()).train()
