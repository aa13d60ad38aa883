"""Trains a text classifier and keeps a uniform sample of its activations to calibrate quantisation with."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments


class Classifier(nn.Module):
    def __init__(self, capacity):
        super().__init__()
        self.embed, self.head = nn.Embedding(400, 64), nn.Linear(64, 3)
        self.capacity, self.offered, self.reservoir = capacity, 0, []

    def offer(self, activations):
        self.offered += 1
        if len(self.reservoir) < self.capacity:
            self.reservoir.append(activations)
        elif (slot := random.randrange(self.offered)) < self.capacity:
            self.reservoir[slot] = activations

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        self.offer(hidden.detach())
        return {"loss": F.cross_entropy(self.head(hidden.mean(1)), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    texts = [{"input_ids": row, "labels": int(row[0] % 3)} for row in torch.randint(400, (640, 32))]
    args = TrainingArguments(
        output_dir=hooks.workdir,
        num_train_epochs=8,
        per_device_train_batch_size=8,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(Classifier(180), args, train_dataset=texts, callbacks=hooks.hf()).train()
