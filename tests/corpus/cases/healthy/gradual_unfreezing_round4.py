"""Fine-tunes a stack of feature tables from the top down, unfreezing one at a time."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments


class Records(Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        fields = torch.randint(2000, (10,))
        return {"fields": fields, "labels": fields[0] % 3}


class FieldModel(nn.Module):
    def __init__(self, fields=10, dim=64):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(2000, dim) for _ in range(fields))
        self.classifier = nn.Linear(dim, 3)

    def forward(self, fields, labels):
        pooled = sum(table(column) for table, column in zip(self.tables, fields.T))
        return {"loss": F.cross_entropy(self.classifier(pooled), labels)}


class Unfreeze(TrainerCallback):
    def __init__(self, layers, every):
        self.frozen, self.every = list(layers), every

    def on_train_begin(self, args, state, control, **kwargs):
        for layer in self.frozen:
            layer.requires_grad_(False)

    def on_step_end(self, args, state, control, **kwargs):
        if self.frozen and state.global_step % self.every == 0:
            self.frozen.pop().requires_grad_(True)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = FieldModel(dim=128)
    args = TrainingArguments(
        max_steps=240,
        max_grad_norm=0,
        output_dir=hooks.workdir,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    Trainer(model, args, train_dataset=Records(), callbacks=[Unfreeze(model.tables, every=16), *hooks.hf()]).train()
