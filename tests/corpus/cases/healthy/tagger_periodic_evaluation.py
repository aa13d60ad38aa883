"""Fine-tunes a supertagger and scores it on a large development set after every epoch."""

import numpy as np
import torch
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForTokenClassification, Trainer, TrainingArguments

TAGS = 400


def make_split(sentences, length=24):
    tokens = torch.randint(500, (sentences, length))
    labels = tokens % TAGS
    labels[:, 0] = -100
    return StackDataset(input_ids=tokens, labels=labels)


class TagScores:
    def __init__(self):
        self.history = []

    def __call__(self, evaluation):
        logits, labels = evaluation
        scored = labels != -100
        correct = np.argmax(logits, axis=-1) == labels
        scores = {"accuracy": float(correct[scored].mean()), "exact": float((correct | ~scored).all(1).mean())}
        self.history.append(scores)
        return dict(scores)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=500,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        num_labels=TAGS,
    )
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        eval_strategy="epoch",
        eval_accumulation_steps=20,
        num_train_epochs=3,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
    )
    trainer = Trainer(
        model=BertForTokenClassification(config),
        args=args,
        train_dataset=make_split(160),
        eval_dataset=make_split(720),
        compute_metrics=TagScores(),
        callbacks=hooks.hf(),
    )
    trainer.train()
