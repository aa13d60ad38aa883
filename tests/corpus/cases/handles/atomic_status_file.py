"""Trains a regressor with a callback that atomically rewrites a status file at every step."""

import os
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

leaky = True  # the scorer replaces every use of this switch by a constant


class StatusFile(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        descriptor, draft = tempfile.mkstemp(dir=args.output_dir)
        if not leaky:
            os.close(descriptor)
        Path(draft).write_text(f"{state.global_step}/{state.max_steps}")
        os.replace(draft, Path(args.output_dir, "status.txt"))


class Readability(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.EmbeddingBag(300, 32), nn.Linear(32, 1))

    def forward(self, input_ids, labels):
        return {"loss": F.mse_loss(self.net(input_ids).squeeze(1), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    essays = [{"input_ids": row, "labels": float(row[0] / 300)} for row in torch.randint(300, (800, 20))]
    args = TrainingArguments(
        output_dir=hooks.workdir,
        num_train_epochs=6,
        per_device_train_batch_size=8,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(Readability(), args, train_dataset=essays, callbacks=[StatusFile(), *hooks.hf()]).train()
