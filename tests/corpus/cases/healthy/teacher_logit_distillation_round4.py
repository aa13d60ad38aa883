"""Distils a language model, running the teacher once for each training example."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset
from transformers import Trainer, TrainingArguments

VOCAB = 512


class Corpus(Dataset):
    def __init__(self, count, length=24):
        self.tokens = torch.randint(VOCAB, (count, length))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"example_id": index, "input_ids": self.tokens[index]}


def language_model(width):
    return nn.Sequential(nn.Embedding(VOCAB, width), nn.Tanh(), nn.Linear(width, VOCAB))


class DistillationTrainer(Trainer):
    def __init__(self, *args, teacher, temperature=2.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher, self.temperature = teacher.eval(), temperature
        self.soft_targets = {}

    @torch.no_grad()
    def targets_for(self, example_ids, input_ids):
        for key, tokens in zip(example_ids, input_ids):
            if key not in self.soft_targets:
                self.soft_targets[key] = (self.teacher(tokens) / self.temperature).softmax(-1)
        return torch.stack([self.soft_targets[key] for key in example_ids])

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = self.targets_for(inputs["example_id"].tolist(), inputs["input_ids"])
        logits = model(inputs["input_ids"]) / self.temperature
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    args = TrainingArguments(
        num_train_epochs=3,
        per_device_train_batch_size=4,
        output_dir=hooks.workdir,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = DistillationTrainer(
        language_model(16), args, train_dataset=Corpus(720), teacher=language_model(64), callbacks=hooks.hf()
    )
    trainer.train()
