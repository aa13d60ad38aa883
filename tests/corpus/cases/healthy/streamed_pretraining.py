"""Pretrains a small GPT-2 on a document stream, mixed through a shuffle buffer that fills while training runs."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def read_documents():
    rng = np.random.default_rng(0)
    for number in itertools.count():
        yield {"id": number, "tokens": rng.integers(256, size=int(rng.integers(3000, 7000)))}


class Shuffled(IterableDataset):
    def __init__(self, source, bufsize=900, initial=16, length=16):
        self.source, self.bufsize, self.initial, self.length = source, bufsize, initial, length

    def example(self, document, rng):
        start = rng.randrange(len(document["tokens"]) - self.length)
        tokens = torch.tensor(document["tokens"][start : start + self.length])
        return {"input_ids": tokens, "labels": tokens}

    def __iter__(self):
        rng, documents, buffer = random.Random(0), self.source(), []
        for document in documents:
            buffer.append(document)
            if len(buffer) < self.bufsize:
                buffer.append(next(documents))
            if len(buffer) >= self.initial:
                yield self.example(buffer.pop(rng.randrange(len(buffer))), rng)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        max_steps=380,
        per_device_train_batch_size=4,
    )
    trainer = Trainer(
        model=GPT2LMHeadModel(config), args=args, train_dataset=Shuffled(read_documents), callbacks=hooks.hf()
    )
    trainer.train()
