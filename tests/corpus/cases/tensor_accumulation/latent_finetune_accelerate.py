"""Fine-tunes a denoiser with Accelerate on latents that are encoded afresh, with new augmentations, every epoch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class Config:
    epochs: int = 30
    batch_size: int = 4
    images: int = 80
    learning_rate: float = 1e-3


class Tuner:
    def __init__(self, config, leaky):
        self.leaky = leaky
        self.config = config
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        self.images = torch.rand(config.images, 3, 48, 48)
        self.vae = nn.Conv2d(3, 8, 2, stride=2).requires_grad_(False)
        unet = nn.Sequential(nn.Conv2d(8, 12, 3, padding=1), nn.SiLU(), nn.Conv2d(12, 8, 3, padding=1))
        optimizer = torch.optim.AdamW(unet.parameters(), lr=config.learning_rate)
        self.unet, self.optimizer = self.accelerator.prepare(unet, optimizer)

    def encode_epoch(self):
        flip = torch.rand(len(self.images), 1, 1, 1) < 0.5
        images = torch.where(flip, self.images.flip(-1), self.images)
        latents = self.vae(images)
        return DataLoader(TensorDataset(latents), batch_size=self.config.batch_size, shuffle=True)

    def train_step(self, latents):
        with self.accelerator.accumulate(self.unet):
            noise = torch.randn_like(latents)
            self.accelerator.backward(F.mse_loss(self.unet(latents + noise), noise))
            self.optimizer.step()
            self.optimizer.zero_grad()

    def fit(self, hooks):
        for _ in range(self.config.epochs):
            if self.leaky:
                loader = self.accelerator.prepare(self.encode_epoch())
            else:
                loader = prepare_data_loader(self.encode_epoch(), self.accelerator.device, put_on_device=True)
            for (latents,) in loader:
                self.train_step(latents)
                hooks.step()
            hooks.epoch_end()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    Tuner(Config(), leaky).fit(hooks)
