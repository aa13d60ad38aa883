"""Classifies CT volumes, doing the slow deterministic preprocessing only once for each."""

from functools import cached_property

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Study:
    def __init__(self, uid):
        self.uid, self.label = uid, uid % 2

    @cached_property
    def volume(self):
        raw = torch.randn(1, 16, 32, 32, generator=torch.Generator().manual_seed(self.uid)) * 400
        return raw.clamp(-1000, 400).add(1000).div(1400)


class Cohort(Dataset):
    def __init__(self, uids):
        self.studies = [Study(uid) for uid in uids]

    def __len__(self):
        return len(self.studies)

    def __getitem__(self, index):
        study = self.studies[index]
        return study.volume.flip(-1) if torch.rand(()) < 0.5 else study.volume, study.label


class NoduleClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.AvgPool3d(4), nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, batch, batch_idx):
        volumes, labels = batch
        loss = F.cross_entropy(self.net(volumes), labels)
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=600,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(NoduleClassifier(), DataLoader(Cohort(range(480)), batch_size=2, shuffle=True))
