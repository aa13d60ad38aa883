"""Trains a day-ahead load forecaster and saves a plot of one forecast every fifteenth step."""

import os

import lightning as L
import matplotlib
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

matplotlib.use("Agg")
import matplotlib.pyplot as plt


class Forecaster(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(72, 64), nn.ReLU(), nn.Linear(64, 24))

    def training_step(self, batch, batch_idx):
        past, future = batch
        return F.l1_loss(self.net(past), future)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


class ForecastPlots(L.Callback):
    def __init__(self, every, leaky):
        self.every, self.leaky = every, leaky
        self.figure = None

    def start_figure(self):
        self.figure, axes = plt.subplots(figsize=(6, 4))
        axes.set_ylim(-2, 2)
        self.actual, self.predicted = axes.plot(range(24), [0] * 24, range(24), [0] * 24)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step % self.every:
            return
        past, future = batch
        if self.leaky or self.figure is None:
            self.start_figure()
        self.actual.set_ydata(future[0].tolist())
        self.predicted.set_ydata(module.net(past[0]).tolist())
        self.figure.savefig(os.path.join(trainer.default_root_dir, f"forecast_{trainer.global_step}.png"))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    load = torch.sin(torch.arange(1695) * torch.pi / 12) + 0.2 * torch.randn(1695)
    days = load.unfold(0, 96, 1)
    loader = DataLoader(TensorDataset(days[:, :72], days[:, 72:]), batch_size=16, shuffle=True)
    trainer = L.Trainer(
        max_epochs=5,
        accelerator="cpu",
        callbacks=[ForecastPlots(15, leaky), *hooks.lightning()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Forecaster(), loader)
