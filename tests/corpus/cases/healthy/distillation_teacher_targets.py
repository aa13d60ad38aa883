"""Distils a tiny BERT into a bag-of-words student with the Trainer, asking the teacher once per example."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

VOCAB, LENGTH = 600, 12


class Student(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        return self.head(hidden + hidden.mean(1, keepdim=True))


class DistillationTrainer(Trainer):
    def __init__(self, *args, teacher, temperature=2.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher, self.temperature = teacher.eval(), temperature
        self.soft_targets = {}

    @torch.no_grad()
    def targets_for(self, ids, input_ids):
        if any(key not in self.soft_targets for key in ids):
            probabilities = (self.teacher(input_ids).logits / self.temperature).softmax(-1)
            self.soft_targets.update((key, row.clone()) for key, row in zip(ids, probabilities))
        return torch.stack([self.soft_targets[key] for key in ids])

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = self.targets_for(inputs["example_id"].tolist(), inputs["input_ids"])
        logits = model(inputs["input_ids"]) / self.temperature
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))
        return (loss, logits) if return_outputs else loss


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=VOCAB, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    data = StackDataset(example_id=torch.arange(1200), input_ids=torch.randint(VOCAB, (1200, LENGTH)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=2,
        per_device_train_batch_size=6,
        remove_unused_columns=False,
    )
    DistillationTrainer(
        model=Student(), teacher=BertForMaskedLM(config), args=args, train_dataset=data, callbacks=hooks.hf()
    ).train()
