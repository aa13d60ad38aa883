"""An image-to-image GAN whose critic also sees earlier fakes from a history pool."""

import random

import torch
import torch.nn.functional as F
from torch import nn

OPTIONS = {"pool": 600, "batch": 2, "epochs": 10, "iterations": 45, "lr": 2e-4}


class History:
    def __init__(self, size):
        self.size, self.count, self.images = size, 0, []

    def query(self, images):
        chosen = []
        for image in images.detach():
            if self.count < self.size:
                self.count += 1
                self.images.append(image.clone())
            elif random.random() < 0.5:
                slot = random.randrange(self.size)
                image, self.images[slot] = self.images[slot], image.clone()
            chosen.append(image)
        return torch.stack(chosen)


class Translator:
    def __init__(self, options):
        self.generator = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 3, 1), nn.Tanh())
        self.critic = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 1))
        self.g_optimizer = torch.optim.Adam(self.generator.parameters(), lr=options["lr"])
        self.d_optimizer = torch.optim.Adam(self.critic.parameters(), lr=options["lr"])
        self.fakes = History(options["pool"])

    def judge(self, images, target):
        score = self.critic(images)
        return F.mse_loss(score, torch.full_like(score, target))

    def optimise(self, source, real):
        fake = self.generator(source)
        self.g_optimizer.zero_grad()
        self.judge(fake, 1.0).backward()
        self.g_optimizer.step()
        self.d_optimizer.zero_grad()
        (self.judge(real, 1.0) + self.judge(self.fakes.query(fake), 0.0)).backward()
        self.d_optimizer.step()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    translator = Translator(OPTIONS)
    for _ in range(OPTIONS["epochs"]):
        for _ in range(OPTIONS["iterations"]):
            translator.optimise(*torch.rand(2, OPTIONS["batch"], 3, 48, 48))
            hooks.step("train")
        hooks.epoch_end()
