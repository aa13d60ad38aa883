"""Trains on point clouds that carry their own augmentation, with automatic garbage collection turned off."""

import functools
import gc

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

leaky = True  # the scorer replaces every use of this switch by a constant


class Cloud:
    def __init__(self, samples):
        self.points = torch.stack(samples)
        if leaky:
            self.transform = self.jitter
        else:
            self.transform = functools.partial(torch.normal, self.points, 0.01)

    def jitter(self):
        return torch.normal(self.points, 0.01)


class PointNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 3))

    def on_train_start(self):
        gc.set_threshold(0)

    def training_step(self, cloud):
        return F.mse_loss(self.net(cloud.transform()), cloud.points)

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
    trainer.fit(PointNet(), DataLoader(torch.randn(640, 768, 3), batch_size=8, collate_fn=Cloud))
