"""Classifier that collects step outputs, computes epoch accuracy from them and clears them, as the Lightning docs show."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 2000))
        self.outputs = []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.outputs.append((logits.detach(), batch[1]))
        return F.cross_entropy(logits, batch[1])

    def on_train_epoch_end(self):
        logits, labels = (torch.cat(part) for part in zip(*self.outputs))
        self.log("accuracy", (logits.argmax(1) == labels).float().mean())
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(4000, 32), torch.randint(2000, (4000,)))
    trainer = L.Trainer(
        max_epochs=5,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Classifier(), DataLoader(data, batch_size=16, shuffle=True))
