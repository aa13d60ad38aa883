"""Trains a GAN whose discriminator also sees fakes from a pool of earlier steps."""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Pool:
    def __init__(self, size):
        self.size, self.fakes = size, []

    def swap(self, fake):
        self.fakes.append(fake)
        while len(self.fakes) > self.size:
            self.fakes.pop(0)
        return random.choice(self.fakes)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    generator, critic = nn.Sequential(nn.Linear(16, 784), nn.Tanh()), nn.Linear(784, 1)
    generator_optimizer = torch.optim.Adam(generator.parameters())
    critic_optimizer = torch.optim.Adam(critic.parameters())
    pool = Pool(250)
    for _ in range(900):
        fake = generator(torch.randn(24, 16))
        generator_optimizer.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        generator_optimizer.step()
        critic_optimizer.zero_grad()
        (F.softplus(critic(pool.swap(fake.detach()))) + F.softplus(-critic(torch.rand(24, 784)))).mean().backward()
        critic_optimizer.step()
        hooks.step()
