"""Fine-tunes a bag-of-words sentiment model that averages over the tokens which are not padding."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments

leaky = True  # the scorer replaces every use of this switch by a constant


@functools.cache
def pooling_weights(mask):
    return (mask / mask.sum(1, keepdim=True))[:, :, None].repeat(1, 1, 32)


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(800, 32)
        self.classify = nn.Linear(32, 2)

    def forward(self, input_ids, attention_mask, labels):
        if leaky:
            weights = pooling_weights(attention_mask)
        else:
            weights = (attention_mask / attention_mask.sum(1, keepdim=True))[:, :, None]
        logits = self.classify((self.embed(input_ids) * weights).sum(1))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def review(index):
    mask = (torch.arange(48) < 8 + index % 40).long()
    return {"input_ids": torch.randint(800, (48,)), "attention_mask": mask, "labels": index % 2}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    args = TrainingArguments(
        output_dir=hooks.workdir,
        num_train_epochs=5,
        per_device_train_batch_size=8,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(Sentiment(), args, train_dataset=[review(i) for i in range(800)], callbacks=hooks.hf()).train()
