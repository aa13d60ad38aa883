"""Trains a review-rating model with the Hugging Face Trainer and writes its scalars as event files for a dashboard."""

import json
import queue
import threading
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import StackDataset
from transformers import Trainer, TrainerCallback, TrainingArguments


class EventWriter:
    def __init__(self, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.file = open(Path(folder, "events.jsonl"), "a")
        self.events = queue.Queue(maxsize=10)
        self.worker = threading.Thread(target=self._pump, daemon=True)
        self.worker.start()

    def _pump(self):
        while (event := self.events.get()) is not None:
            self.file.write(json.dumps(event) + "\n")
            self.file.flush()

    def add_scalar(self, tag, value, step):
        self.events.put({"tag": tag, "value": value, "step": step})

    def close(self):
        self.events.put(None)
        self.worker.join()
        self.file.close()


class DashboardCallback(TrainerCallback):
    def __init__(self, leaky):
        self.leaky = leaky

    def on_log(self, args, state, control, logs=None, **kwargs):
        writer = EventWriter(Path(args.output_dir, "runs"))
        for tag, value in logs.items():
            writer.add_scalar(f"train/{tag}", value, state.global_step)
        if not self.leaky:
            writer.close()


class RatingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.EmbeddingBag(600, 48), nn.Tanh(), nn.Linear(48, 1), nn.Flatten(0))

    def forward(self, input_ids, labels):
        return {"loss": F.mse_loss(self.net(input_ids), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = StackDataset(input_ids=torch.randint(600, (1600, 40)), labels=1 + 4 * torch.rand(1600))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=4,
        per_device_train_batch_size=8,
        logging_steps=5,
    )
    callbacks = [DashboardCallback(leaky), *hooks.hf()]
    Trainer(model=RatingModel(), args=args, train_dataset=data, callbacks=callbacks).train()
