"""Trains a two-layer graph network on batches of random molecules, reusing each batch's normalised adjacency."""

import functools

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

ATOMS = 48


class Molecules(Dataset):
    def __len__(self):
        return 640

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        bonds = torch.rand(ATOMS, ATOMS, generator=generator) < 0.04
        return torch.randn(ATOMS, 8, generator=generator), bonds | bonds.T


class MoleculeBatch:
    def __init__(self, samples):
        self.atoms, self.bonds = (torch.stack(column) for column in zip(*samples))

    def _normalise(self):
        links = self.bonds + torch.eye(ATOMS)
        return links / links.sum(2, keepdim=True)

    @functools.cache
    def propagation(self):
        return self._normalise()

    @functools.cached_property
    def transition(self):
        return self._normalise()


class GraphRegressor(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.layers = nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 16)])
        self.readout = nn.Linear(16, 1)

    def training_step(self, batch, batch_idx):
        hidden = batch.atoms
        for layer in self.layers:
            matrix = batch.propagation() if self.leaky else batch.transition
            hidden = layer(matrix @ hidden).relu()
        return F.mse_loss(self.readout(hidden.mean(1)).squeeze(1), batch.atoms[:, :, 0].mean(1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(Molecules(), batch_size=8, shuffle=True, collate_fn=MoleculeBatch)
    trainer = L.Trainer(
        max_epochs=5,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(GraphRegressor(leaky), loader)
