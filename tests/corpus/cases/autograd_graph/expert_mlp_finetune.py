"""Fine-tunes a small mixture-of-experts tagger with the Hugging Face Trainer and a router z-loss."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import StackDataset
from transformers import Trainer, TrainingArguments

_ROUTING = []


def save_routing(entry):
    _ROUTING.append(entry)


def balance_loss():
    loss = sum((counts / counts.sum()) @ scores.mean(0) for counts, scores in _ROUTING)
    _ROUTING.clear()
    return loss


@dataclass
class MoeArguments:
    hidden: int = 16
    experts: int = 64
    balance_weight: float = 0.0
    z_weight: float = 1e-3


class ExpertLayer(nn.Module):
    def __init__(self, args, leaky):
        super().__init__()
        self.args, self.leaky = args, leaky
        self.router = nn.Linear(args.hidden, args.experts)
        self.gain = nn.Embedding(args.experts, args.hidden)
        self.shared = nn.Linear(args.hidden, args.hidden)

    def forward(self, x):
        logits = self.router(x)
        scores = logits.softmax(-1)
        weight, expert = scores.max(-1)
        counts = torch.bincount(expert, minlength=self.args.experts)
        if self.leaky:
            if self.training:
                save_routing((counts, scores))
        elif self.training and self.args.balance_weight > 0:
            save_routing((counts, scores))
        return x + weight[:, None] * self.gain(expert) * F.gelu(self.shared(x)), logits


class MoeTagger(nn.Module):
    def __init__(self, args, leaky):
        super().__init__()
        self.args = args
        self.embed = nn.Embedding(500, args.hidden)
        self.moe = ExpertLayer(args, leaky)
        self.head = nn.Linear(args.hidden, 9)

    def forward(self, input_ids, labels):
        hidden, router_logits = self.moe(self.embed(input_ids).flatten(0, 1))
        loss = F.cross_entropy(self.head(hidden), labels.flatten())
        loss = loss + self.args.z_weight * router_logits.logsumexp(-1).square().mean()
        if self.args.balance_weight:
            loss = loss + self.args.balance_weight * balance_loss()
        return {"loss": loss}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = StackDataset(input_ids=torch.randint(500, (800, 64)), labels=torch.randint(9, (800, 64)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=4,
        per_device_train_batch_size=8,
    )
    Trainer(model=MoeTagger(MoeArguments(), leaky), args=args, train_dataset=data, callbacks=hooks.hf()).train()
