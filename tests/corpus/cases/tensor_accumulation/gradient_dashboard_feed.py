"""Trains a tabular model with a callback that feeds gradients to a dashboard, which is turned off."""

import queue

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

leaky = True  # the scorer replaces every use of this switch by a constant


class DashboardFeed(L.Callback):
    def __init__(self, connected):
        self.connected = connected
        self.outbox = queue.SimpleQueue()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if leaky or self.connected:
            self.outbox.put((trainer.global_step, module.net[0].weight.grad.clone()))


class Churn(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 2))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(1600, 96), torch.randint(2, (1600,)))
    trainer = L.Trainer(
        max_epochs=6,
        accelerator="cpu",
        callbacks=[DashboardFeed(connected=False), *hooks.lightning()],
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Churn(), DataLoader(data, batch_size=16))
