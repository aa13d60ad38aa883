"""Trains a variational autoencoder whose KL weight follows the recent KL terms."""

from typing import ClassVar

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

leaky = True  # the scorer replaces every use of this switch by a constant


class Bottleneck(nn.Module):
    divergences: ClassVar[list] = []

    def forward(self, moments):
        mean, log_variance = moments.chunk(2, dim=1)
        kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).mean()
        self.divergences.append(kl if leaky else kl.item())
        return mean + torch.randn_like(mean) * (0.5 * log_variance).exp(), kl


class VAE(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(196, 128), nn.SiLU(), nn.Linear(128, 32))
        self.bottleneck = Bottleneck()
        self.decoder = nn.Sequential(nn.Linear(16, 128), nn.SiLU(), nn.Linear(128, 196))

    def training_step(self, images):
        code, kl = self.bottleneck(self.encoder(images))
        loss = F.mse_loss(self.decoder(code), images)
        return loss + (0.1 if max(Bottleneck.divergences[-5:]) > 1 else 0.01) * kl

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=6,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(VAE(), DataLoader(torch.rand(2560, 196), batch_size=32))
