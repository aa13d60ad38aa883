"""Keeps the six best checkpoints in memory, to average them into a model soup."""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Soup(L.Callback):
    def __init__(self):
        self.best = []

    def on_validation_end(self, trainer, module):
        self.best.append((trainer.callback_metrics["error"].item(), copy.deepcopy(module.state_dict())))
        self.best = sorted(self.best, key=lambda entry: entry[0])[:6]


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(384, 768), nn.ReLU(), nn.Linear(768, 1))

    def training_step(self, inputs):
        return F.mse_loss(self.net(inputs), inputs[:, :1])

    def validation_step(self, inputs):
        self.log("error", F.l1_loss(self.net(inputs), inputs[:, :1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=16,
        accelerator="cpu",
        callbacks=[Soup(), *hooks.lightning()],
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regressor(), DataLoader(torch.randn(400, 384), 16), DataLoader(torch.randn(80, 384), 16))
