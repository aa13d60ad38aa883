"""Predicts gene expression in Lightning and logs the per-epoch cosine similarity to the measured profiles."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import CosineSimilarity, MeanAbsoluteError, MetricCollection

GENES = 2000


class Perturbations(Dataset):
    def __init__(self, cells):
        self.doses = torch.randn(cells, 12)
        self.response = torch.randn(12, GENES)

    def __len__(self):
        return len(self.doses)

    def __getitem__(self, index):
        return self.doses[index], torch.tanh(self.doses[index] @ self.response)


class ExpressionModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 16), nn.SiLU(), nn.Linear(16, GENES))
        self.train_metrics = MetricCollection(
            {"cosine": CosineSimilarity(reduction="mean"), "mae": MeanAbsoluteError()}, prefix="train/"
        )

    def training_step(self, batch, batch_idx):
        doses, measured = batch
        predicted = self.net(doses)
        self.train_metrics.update(predicted.detach(), measured)
        self.log_dict(self.train_metrics, on_step=False, on_epoch=True)
        return F.mse_loss(predicted, measured)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(ExpressionModel(), DataLoader(Perturbations(1600), batch_size=10, shuffle=True))
