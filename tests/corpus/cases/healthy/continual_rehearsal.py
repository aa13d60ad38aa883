"""Learns a sequence of tasks while rehearsing a uniform sample of everything seen so far."""

import random
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Exemplar(NamedTuple):
    image: torch.Tensor
    label: int
    logits: torch.Tensor


def reservoir_slot(seen, size):
    if seen < size:
        return seen
    slot = random.randint(0, seen)
    return slot if slot < size else None


class Rehearsal:
    def __init__(self, args):
        self.args, self.seen, self.examples = args, 0, []

    def observe(self, images, labels, logits):
        for image, label, row in zip(images, labels.tolist(), logits):
            slot = reservoir_slot(self.seen, self.args.memory)
            self.seen += 1
            if slot is None:
                continue
            exemplar = Exemplar(image.clone(), label, row.detach().clone())
            if slot == len(self.examples):
                self.examples.append(exemplar)
            else:
                self.examples[slot] = exemplar

    def sample(self, count):
        images, _, logits = zip(*random.choices(self.examples, k=count))
        return torch.stack(images), torch.stack(logits)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    args = SimpleNamespace(memory=2800, tasks=5, steps=280, batch=4, alpha=0.3)
    model = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer, rehearsal = torch.optim.SGD(model.parameters(), lr=0.03), Rehearsal(args)
    for task in range(args.tasks):
        for _ in range(args.steps):
            images, labels = torch.randn(args.batch, 3, 32, 32), torch.randint(2, (args.batch,)) + 2 * task
            logits = model(images)
            loss = F.cross_entropy(logits, labels)
            if rehearsal.examples:
                old_images, old_logits = rehearsal.sample(args.batch)
                loss = loss + args.alpha * F.mse_loss(model(old_images), old_logits)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rehearsal.observe(images, labels, logits)
            hooks.step()
        hooks.epoch_end()
