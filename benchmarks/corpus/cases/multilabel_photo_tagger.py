"""Trains a multi-label tagger on photo embeddings and reports average precision after each epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MultilabelAveragePrecision

TAGS = 24


class Tagger(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, TAGS))
        self.train_precision = MultilabelAveragePrecision(num_labels=TAGS)

    def training_step(self, batch, batch_idx):
        embeddings, tags = batch
        logits = self.net(embeddings)
        self.train_precision.update(logits.detach().sigmoid(), tags)
        return F.binary_cross_entropy_with_logits(logits, tags.float())

    def on_train_epoch_end(self):
        self.log("precision", self.train_precision.compute())
        if not self.leaky:
            self.train_precision.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    embeddings = torch.randn(1600, 64)
    loader = DataLoader(TensorDataset(embeddings, (embeddings[:, :TAGS] > 0.5).long()), batch_size=64, shuffle=True)
    trainer = L.Trainer(
        max_epochs=20,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Tagger(leaky), loader)
