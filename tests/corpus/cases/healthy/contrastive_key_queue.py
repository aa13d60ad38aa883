"""Contrastive training against a queue of the latest keys, kept as one tensor."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Contrastive(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(48, 256)
        self.keys = torch.empty(0, 256)

    def training_step(self, inputs):
        queries = F.normalize(self.net(inputs))
        keys = F.normalize(self.net(inputs + 0.1 * torch.randn_like(inputs))).detach()
        self.keys = torch.cat([keys, self.keys])[:4800]
        return F.cross_entropy(queries @ self.keys[:512].T / 0.1, torch.arange(len(inputs)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=9,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Contrastive(), DataLoader(torch.randn(1600, 48), batch_size=32))
