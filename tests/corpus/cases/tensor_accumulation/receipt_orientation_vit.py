"""Trains a small ViT to tell which way up a scanned receipt is."""

import numpy as np
import torch
from torch.utils.data import Dataset
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification


class Decode:
    def __call__(self, record):
        rng = np.random.default_rng(record["scan_id"])
        record["image"] = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
        return record


class Rotate:
    def __call__(self, record):
        record["image"] = np.ascontiguousarray(np.rot90(record["image"], record["turns"]))
        return record


class Normalize:
    def __call__(self, record):
        record["pixel_values"] = torch.from_numpy(record["image"]).permute(2, 0, 1) / 127.5 - 1
        return record


class BaseDataset(Dataset):
    def __init__(self, transforms, leaky):
        self.leaky = leaky
        self.transforms = transforms
        self.records = self.load_annotations()

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index] if self.leaky else dict(self.records[index])
        for transform in self.transforms:
            record = transform(record)
        return {"pixel_values": record["pixel_values"], "labels": record["turns"]}


class Receipts(BaseDataset):
    def load_annotations(self):
        return [{"scan_id": number, "turns": number % 4} for number in range(40_000)]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = ViTConfig(
        image_size=64,
        patch_size=16,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        num_labels=4,
    )
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        max_steps=360,
        per_device_train_batch_size=4,
    )
    data = Receipts([Decode(), Rotate(), Normalize()], leaky)
    Trainer(model=ViTForImageClassification(config), args=args, train_dataset=data, callbacks=hooks.hf()).train()
