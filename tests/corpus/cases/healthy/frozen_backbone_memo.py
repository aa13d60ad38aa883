"""Trains a linear probe on a frozen backbone whose features are memoised by image number."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, RandomSampler


class Probe(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.images = torch.randn(400, 64)
        self.backbone = nn.Linear(64, 8192).requires_grad_(False)
        self.head = nn.Linear(8192, 2)
        self.memo = {}

    def features(self, number):
        if number not in self.memo:
            self.memo[number] = self.backbone(self.images[number])
        return self.memo[number]

    def training_step(self, numbers):
        return F.cross_entropy(self.head(torch.stack([self.features(n) for n in numbers.tolist()])), numbers % 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=1e-4)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    sampler = RandomSampler(range(400), replacement=True, num_samples=480)
    trainer = L.Trainer(
        max_epochs=16,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Probe(), DataLoader(range(400), batch_size=8, sampler=sampler))
