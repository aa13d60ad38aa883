"""Masked-LM fine-tuning of a tiny BERT that logs every step and evaluates token accuracy every 100 steps."""

import torch
from torch.utils.data import Dataset
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments


class Documents(Dataset):
    def __init__(self, count):
        self.tokens = torch.randint(1, 500, (count, 16))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, i):
        return {"input_ids": self.tokens[i].masked_fill(torch.rand(16) < 0.15, 0), "labels": self.tokens[i]}


def accuracy(result):
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = BertForMaskedLM(
        BertConfig(vocab_size=500, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    )
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        dataloader_pin_memory=False,
        num_train_epochs=5,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=8,
        eval_strategy="steps",
        eval_steps=100,
        logging_steps=1,
    )
    Trainer(
        model=model,
        args=args,
        train_dataset=Documents(480),
        eval_dataset=Documents(400),
        compute_metrics=accuracy,
        callbacks=hooks.hf(),
    ).train()
