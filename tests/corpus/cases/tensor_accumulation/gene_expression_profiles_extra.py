"""Predicts gene expression and reports its cosine similarity on a validation set after every epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import CosineSimilarity, MeanAbsoluteError, MetricCollection

leaky = True  # the scorer replaces every use of this switch by a constant


class Expression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))
        self.val_metrics = MetricCollection({"mae": MeanAbsoluteError(), "cosine": CosineSimilarity("mean")})
        self.genes = nn.Linear(16, 512)

    def training_step(self, batch):
        return F.mse_loss(self.genes(self.net(batch[0])), batch[1])

    def validation_step(self, batch):
        self.val_metrics.update(self.genes(self.net(batch[0])), batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.val_metrics.compute())
        if not leaky:
            self.val_metrics.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def cells(count):
    return DataLoader(TensorDataset(torch.randn(count, 32), torch.randn(count, 512)), batch_size=32)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=14,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Expression(), cells(800), cells(320))
