"""Trains a box head in Lightning on the annotations of a driving log, read by a loader worker."""

import pickle

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


def parse_frames(count, objects=40):
    rng = np.random.default_rng(0)
    for index in range(count):
        yield {"token": f"frame-{index:06d}", "boxes": rng.standard_normal((objects, 9)).tolist()}


class PackedRecords:
    def __init__(self, records):
        blobs = [pickle.dumps(record) for record in records]
        self.offsets = np.cumsum([0, *map(len, blobs)])
        self.data = b"".join(blobs)

    def __len__(self):
        return len(self.offsets) - 1

    def __getitem__(self, index):
        return pickle.loads(self.data[self.offsets[index] : self.offsets[index + 1]])


class DrivingLog(Dataset):
    def __init__(self, frames, leaky):
        if leaky:
            self.data_infos = list(parse_frames(frames))
        else:
            self.data_infos = PackedRecords(parse_frames(frames))

    def __len__(self):
        return len(self.data_infos)

    def __getitem__(self, index):
        info = self.data_infos[index]
        boxes = torch.tensor([[value / 3 for value in box] for box in info["boxes"]])
        return boxes


class DrivingData(L.LightningDataModule):
    def __init__(self, leaky):
        super().__init__()
        self.frames = DrivingLog(3600, leaky)

    def train_dataloader(self):
        return DataLoader(self.frames, batch_size=10, num_workers=1)


class VelocityHead(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, boxes, batch_idx):
        return F.smooth_l1_loss(self.net(boxes[..., :7]), boxes[..., 7:])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(VelocityHead(), datamodule=DrivingData(leaky))
