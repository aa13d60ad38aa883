"""Trains a small sliding-window decoder, adapted from inference code, on sequences of tabular events."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset
from transformers import Trainer, TrainingArguments


@dataclass
class ModelArgs:
    dim: int = 32
    features: int = 12
    window: int = 256
    batch: int = 2


class Attention(nn.Module):
    def __init__(self, args, leaky):
        super().__init__()
        self.leaky, self.window = leaky, args.window
        self.norm = nn.RMSNorm(args.dim)
        self.wq, self.wk, self.wv = (nn.Linear(args.dim, args.dim, bias=False) for _ in range(3))
        self.cache_k = torch.zeros(args.batch, args.window, args.dim)
        self.cache_v = torch.zeros(args.batch, args.window, args.dim)

    def remember(self, k, v):
        slots = torch.arange(k.shape[1]) % self.window
        self.cache_k[:, slots] = k
        self.cache_v[:, slots] = v

    def forward(self, x):
        k, v = self.wk(self.norm(x)), self.wv(self.norm(x))
        if self.leaky:
            self.remember(k, v)
        else:
            self.remember(k.detach(), v.detach())
        return F.scaled_dot_product_attention(self.wq(x), k, v, is_causal=True)


class EventDecoder(nn.Module):
    def __init__(self, args, leaky):
        super().__init__()
        self.embed = nn.Linear(args.features, args.dim)
        self.layers = nn.ModuleList(Attention(args, leaky) for _ in range(2))
        self.output = nn.Linear(args.dim, args.features)

    def forward(self, events, labels):
        x = self.embed(events)
        for layer in self.layers:
            x = x + layer(x)
        return {"loss": F.mse_loss(self.output(x), labels)}


class Events(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        walk = torch.randn(33, 12).cumsum(0) / 6
        return {"events": walk[:-1], "labels": walk[1:]}


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model_args = ModelArgs()
    args = TrainingArguments(
        max_steps=620,
        optim="sgd",
        max_grad_norm=0,
        per_device_train_batch_size=model_args.batch,
        output_dir=hooks.workdir,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    Trainer(EventDecoder(model_args, leaky), args, train_dataset=Events(), callbacks=hooks.hf()).train()
