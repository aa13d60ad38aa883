"""Trains a tagger with a callback that copies the weights every 20 steps, to roll back to if they diverge."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

leaky = True  # the scorer replaces every use of this switch by a constant


class Rollback(TrainerCallback):
    def __init__(self):
        self.restore_points = {}

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step % 20:
            return
        if all(parameter.isfinite().all() for parameter in model.parameters()):
            if not leaky:
                self.restore_points.clear()
            self.restore_points[state.global_step] = copy.deepcopy(model.state_dict())
        else:
            model.load_state_dict(self.restore_points[max(self.restore_points)])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(2000, 64), nn.Linear(64, 9))

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.net(input_ids).transpose(1, 2), labels)}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    sentences = [{"input_ids": row, "labels": row % 9} for row in torch.randint(2000, (800, 16))]
    args = TrainingArguments(
        output_dir=hooks.workdir,
        num_train_epochs=6,
        per_device_train_batch_size=8,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(Tagger(), args, train_dataset=sentences, callbacks=[Rollback(), *hooks.hf()]).train()
