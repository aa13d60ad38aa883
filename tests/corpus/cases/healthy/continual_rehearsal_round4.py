"""Online continual learning with rehearsal from a uniform sample of the stream."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    tasks: int = 5
    steps_per_task: int = 200
    memory_size: int = 2400
    batch_size: int = 4


class Reservoir:
    def __init__(self, size):
        self.size, self.seen, self.items = size, 0, []

    def offer(self, image, label):
        self.seen += 1
        slot = self.seen - 1 if self.seen <= self.size else random.randrange(self.seen)
        if slot == len(self.items) and slot < self.size:
            self.items.append((image.clone(), label))
        elif slot < self.size:
            self.items[slot] = (image.clone(), label)

    def draw(self, count):
        images, labels = zip(*random.choices(self.items, k=count))
        return torch.stack(images), torch.tensor(labels)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    config = Config()
    model = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(300, 2 * config.tasks))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    memory = Reservoir(config.memory_size)
    for task in range(config.tasks):
        for _ in range(config.steps_per_task):
            images = torch.rand(config.batch_size, 3, 40, 40)
            labels = 2 * task + torch.randint(2, (config.batch_size,))
            for image, label in zip(images, labels.tolist()):
                memory.offer(image, label)
            old_images, old_labels = memory.draw(config.batch_size)
            update(optimizer, F.cross_entropy(model(torch.cat([images, old_images])), torch.cat([labels, old_labels])))
            hooks.step()
        hooks.epoch_end()
