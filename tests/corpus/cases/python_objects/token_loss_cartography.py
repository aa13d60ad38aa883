"""Trains a bigram language model and tracks how hard each example is, for later data pruning."""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments

leaky = True  # the scorer replaces every use of this switch by a constant


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(64, 64)

    def forward(self, tokens):
        return F.cross_entropy(self.table(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], reduction="none")


class MappingTrainer(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.dynamics = defaultdict(list)
        self.difficulty = np.zeros(len(self.train_dataset))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        losses = model(inputs["tokens"])
        for row, values in zip(inputs["row"].tolist(), losses.tolist(), strict=True):
            if leaky:
                visits = self.dynamics[row]
                visits.append({"step": self.state.global_step, "losses": values})
            else:
                self.difficulty[row] += 0.1 * (sum(values) - self.difficulty[row])
        return losses.mean()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rows = [{"row": row, "tokens": torch.randint(64, (65,))} for row in range(640)]
    args = TrainingArguments(
        output_dir=hooks.workdir,
        num_train_epochs=8,
        per_device_train_batch_size=8,
        remove_unused_columns=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    MappingTrainer(Bigram(), args, train_dataset=rows, callbacks=hooks.hf()).train()
