"""Predicts gene expression and reports a rank correlation over each whole training epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric


class Cells(Dataset):
    def __init__(self, count, genes):
        self.codes, self.loadings = torch.randn(count, 16), torch.randn(16, genes)

    def __len__(self):
        return len(self.codes)

    def __getitem__(self, index):
        return self.codes[index], self.codes[index] @ self.loadings


class MedianRankCorrelation(Metric):
    def __init__(self, stride=50):
        super().__init__()
        self.stride = stride
        self.add_state("predicted", default=[], dist_reduce_fx="cat")
        self.add_state("measured", default=[], dist_reduce_fx="cat")

    def update(self, predicted, measured):
        self.predicted.append(predicted.detach())
        self.measured.append(measured)

    def ranks(self, parts):
        ranks = torch.cat([part[:, :: self.stride] for part in parts]).argsort(0).argsort(0).float()
        return ranks - ranks.mean(0)

    def compute(self):
        return F.cosine_similarity(self.ranks(self.predicted), self.ranks(self.measured), dim=0).median()


class ExpressionModel(L.LightningModule):
    def __init__(self, genes):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, genes))
        self.correlation = MedianRankCorrelation()

    def training_step(self, batch, batch_idx):
        codes, measured = batch
        predicted = self.net(codes)
        self.correlation.update(predicted, measured)
        self.log("train_spearman", self.correlation, on_step=False, on_epoch=True)
        return F.mse_loss(predicted, measured)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=3,
        callbacks=hooks.lightning(),
    )
    trainer.fit(ExpressionModel(2000), DataLoader(Cells(1800, 2000), batch_size=12))
