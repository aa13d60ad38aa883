"""Trains a tagger with gradient accumulation and then asks the Trainer for its logits on a test set."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 48))

    def forward(self, input_ids, labels):
        logits = self.net(input_ids)
        return {"loss": F.cross_entropy(logits.transpose(1, 2), labels), "logits": logits}


def sentences(count):
    return [{"input_ids": row, "labels": row % 48} for row in torch.randint(500, (count, 24))]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    args = TrainingArguments(
        output_dir=hooks.workdir,
        num_train_epochs=4,
        gradient_accumulation_steps=4,
        logging_steps=1,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(Tagger(), args, train_dataset=sentences(1280), callbacks=hooks.hf())
    trainer.train()
    print("logits", trainer.predict(sentences(2400)).predictions.shape)
