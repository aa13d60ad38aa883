"""Class-incremental learning with a rehearsal memory shared among all the classes seen so far."""

import random
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn


class RehearsalMemory:
    def __init__(self, budget):
        self.budget = budget
        self.by_class = defaultdict(list)

    @property
    def quota(self):
        return self.budget // max(len(self.by_class), 1)

    def offer(self, image, label):
        kept = self.by_class[label]
        if len(kept) < self.quota:
            kept.append(image.clone())

    def rebalance(self):
        for kept in self.by_class.values():
            del kept[self.quota :]

    def sample(self, count):
        labels = random.choices(list(self.by_class), k=count)
        return torch.stack([random.choice(self.by_class[label]) for label in labels]), torch.tensor(labels)


def task_stream(task, steps):
    for _ in range(steps):
        labels = torch.randint(2 * task, 2 * task + 2, (4,))
        yield torch.rand(4, 3, 40, 40) + labels.view(-1, 1, 1, 1) / 10, labels


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(75, 48), nn.ReLU(), nn.Linear(48, 24))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    memory = RehearsalMemory(budget=1900)
    for task in range(12):
        for images, labels in task_stream(task, 80):
            for image, label in zip(images, labels.tolist()):
                memory.offer(image, label)
            old_images, old_labels = memory.sample(4)
            loss = F.cross_entropy(model(torch.cat([images, old_images])), torch.cat([labels, old_labels]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            hooks.step("train")
        memory.rebalance()
        hooks.epoch_end()
