"""Fine-tunes a small GPT-2 for one epoch on random windows of recordings that are tokenised when first read."""

import random
from functools import lru_cache

import numpy as np
import torch
from torch.utils.data import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def tokenise_recording(recording_id, frames=700):
    rng = np.random.default_rng(recording_id)
    return {"id": recording_id, "codes": rng.integers(1024, size=frames).tolist(), "pitch": rng.random(frames).tolist()}


def build_dataset(count, leaky):
    class LazyRecordings(Dataset):
        def __init__(self, count):
            self.ids = range(count)

        def __len__(self):
            return len(self.ids)

        @lru_cache(maxsize=None if leaky else 16)
        def __getitem__(self, index):
            return tokenise_recording(self.ids[index])

    return LazyRecordings(count)


class WindowCollator:
    def __init__(self, length):
        self.length = length

    def window(self, example):
        start = random.randrange(len(example["codes"]) - self.length)
        return example["codes"][start : start + self.length]

    def __call__(self, examples):
        tokens = torch.tensor([self.window(example) for example in examples])
        return {"input_ids": tokens, "labels": tokens}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=1024, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=1,
        per_device_train_batch_size=4,
        remove_unused_columns=False,
    )
    trainer = Trainer(
        model=GPT2LMHeadModel(config),
        args=args,
        train_dataset=build_dataset(1280, leaky),
        data_collator=WindowCollator(12),
        callbacks=hooks.hf(),
    )
    trainer.train()
