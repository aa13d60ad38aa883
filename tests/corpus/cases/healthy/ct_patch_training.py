"""Trains on random patches of CT volumes, each of which is resampled on first use and then kept."""

from functools import cached_property

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Study:
    def __init__(self, number):
        self.number = number

    @cached_property
    def volume(self):
        raw = torch.randn(1, 1, 8, 8, 8, generator=torch.Generator().manual_seed(self.number))
        return F.interpolate(raw, size=(24, 28, 28))[0]


class Patches(Dataset):
    def __init__(self, studies, size=8):
        self.studies, self.size = studies, size

    def __len__(self):
        return len(self.studies)

    def __getitem__(self, index):
        z, y, x = torch.randint(16, (3,)).tolist()
        patch = self.studies[index].volume[:, z : z + self.size, y : y + self.size, x : x + self.size]
        return patch, (patch > 0.5).float()


class LesionNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 1, 1))

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(Patches([Study(number) for number in range(560)]), batch_size=2, shuffle=True)
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=3,
        callbacks=hooks.lightning(),
    )
    trainer.fit(LesionNet(), loader)
