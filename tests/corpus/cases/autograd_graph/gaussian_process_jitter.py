"""Fits a deep-kernel Gaussian process, retrying with jitter whenever the Cholesky factorisation fails."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

leaky = True  # the scorer replaces every use of this switch by a constant


def factorise(features, jitter):
    kernel = (-torch.cdist(features, features).square()).exp()
    return torch.linalg.cholesky(kernel + jitter * torch.eye(len(kernel)))


class DeepKernel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))
        self.errors_by_step = {}

    def training_step(self, batch):
        features = self.embed(batch[0])
        try:
            factor = factorise(features, 0.0)
        except torch.linalg.LinAlgError as error:
            self.errors_by_step[self.global_step] = error if leaky else repr(error)
            factor = factorise(features, 0.1)
        fit = (batch[1] * torch.cholesky_solve(batch[1], factor)).mean()
        return fit + factor.diagonal().log().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64 * 70, 6), torch.randn(64 * 70, 1))
    trainer = L.Trainer(
        max_epochs=6,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(DeepKernel(), DataLoader(data, batch_size=64))
