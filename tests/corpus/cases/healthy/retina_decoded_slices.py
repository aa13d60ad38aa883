"""Trains a thickness regressor in Lightning on retinal scans that are decoded once and then served from memory."""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler


class CachedDataset(Dataset):
    def __init__(self, records):
        self.records = records
        self._decoded = {}

    def __len__(self):
        return len(self.records)

    def decode(self, record):
        raise NotImplementedError

    def __getitem__(self, index):
        record = self.records[index]
        if record not in self._decoded:
            self._decoded[record] = self.decode(record)
        return self._decoded[record]


class RetinaSlices(CachedDataset):
    def decode(self, record):
        image = np.random.default_rng(record).random((1, 128, 128), dtype=np.float32)
        return torch.from_numpy(image), image[0, 60:68].mean()


class ThicknessModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(256, 1), nn.Flatten(0))

    def training_step(self, batch, batch_idx):
        images, thickness = batch
        return F.mse_loss(self.net(images), thickness)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = RetinaSlices([(patient, depth) for patient in range(30) for depth in range(20)])
    loader = DataLoader(data, batch_size=4, sampler=RandomSampler(data, num_samples=200))
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=14,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(ThicknessModel(), loader)
