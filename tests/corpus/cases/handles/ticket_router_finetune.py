"""Fine-tunes a ticket router with frequent evaluation through a loader of its own."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainingArguments


class Tickets(Dataset):
    def __init__(self, count, length=16):
        self.tokens = torch.randint(500, (count, length))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index], "labels": self.tokens[index, 0] % 5}


class Router(nn.Module):
    def __init__(self, queues=5):
        super().__init__()
        self.embedding = nn.EmbeddingBag(500, 32)
        self.classifier = nn.Linear(32, queues)

    def forward(self, input_ids, labels):
        logits = self.classifier(self.embedding(input_ids))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


class RouterTrainer(Trainer):
    def __init__(self, *args, leaky, **kwargs):
        super().__init__(*args, **kwargs)
        self.leaky = leaky
        self.eval_loader = None

    def build_eval_loader(self):
        loader = DataLoader(self.eval_dataset, batch_size=8, num_workers=1, persistent_workers=True)
        return self.accelerator.prepare(loader)

    def get_eval_dataloader(self, eval_dataset=None):
        if self.leaky:
            return self.build_eval_loader()
        else:
            self.eval_loader = self.eval_loader or self.build_eval_loader()
            return self.eval_loader


def accuracy(result):
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    args = TrainingArguments(
        max_steps=400,
        eval_strategy="steps",
        eval_steps=25,
        output_dir=hooks.workdir,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = RouterTrainer(
        Router(),
        args,
        train_dataset=Tickets(800),
        eval_dataset=Tickets(32),
        compute_metrics=accuracy,
        callbacks=hooks.hf(),
        leaky=leaky,
    )
    trainer.train()
