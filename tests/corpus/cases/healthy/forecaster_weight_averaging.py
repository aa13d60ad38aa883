"""Trains a load forecaster and ends with the average of its best few epochs' weights."""

import copy
import heapq

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class AverageBest(L.Callback):
    def __init__(self, monitor, keep):
        self.monitor, self.keep = monitor, keep
        self.best = []

    def on_validation_end(self, trainer, pl_module):
        score = -trainer.callback_metrics[self.monitor].item()
        heapq.heappush(self.best, (score, trainer.current_epoch, copy.deepcopy(pl_module.state_dict())))
        if len(self.best) > self.keep:
            heapq.heappop(self.best)

    def on_fit_end(self, trainer, pl_module):
        states = [state for *_, state in self.best]
        pl_module.load_state_dict({key: sum(state[key] for state in states) / len(states) for key in states[0]})


class Forecaster(L.LightningModule):
    def __init__(self, width=600):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(96, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 24)
        )

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_mse", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def windows(count):
    series = torch.sin(torch.arange(120) / 4 + 6 * torch.rand(count, 1)) + 0.1 * torch.randn(count, 120)
    return DataLoader(TensorDataset(series[:, :96], series[:, 96:]), batch_size=8)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    callbacks = [AverageBest("val_mse", keep=20), *hooks.lightning()]
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=30,
        num_sanity_val_steps=0,
        callbacks=callbacks,
    )
    trainer.fit(Forecaster(), windows(128), windows(24))
