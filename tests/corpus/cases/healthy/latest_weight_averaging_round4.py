"""Trains a tabular model and finishes with the average of its latest checkpoints."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class LatestAverage(L.Callback):
    def __init__(self, horizon):
        self.horizon = horizon
        self.snapshots = []

    def on_train_epoch_end(self, trainer, pl_module):
        self.snapshots.append({name: value.clone() for name, value in pl_module.state_dict().items()})
        self.snapshots = self.snapshots[-self.horizon :]

    def on_train_end(self, trainer, pl_module):
        names = self.snapshots[0]
        pl_module.load_state_dict({name: sum(s[name] for s in self.snapshots) / len(self.snapshots) for name in names})


class ChurnModel(L.LightningModule):
    def __init__(self, categories=20000, dim=32):
        super().__init__()
        self.embedding = nn.EmbeddingBag(categories, dim, sparse=True)
        self.head = nn.Linear(dim, 2)

    def training_step(self, batch, batch_idx):
        features, churned = batch
        loss = F.cross_entropy(self.head(self.embedding(features)), churned)
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def customers(count=400):
    return TensorDataset(torch.randint(20000, (count, 10)), torch.randint(2, (count,)))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=24,
        callbacks=[LatestAverage(horizon=14), *hooks.lightning()],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(ChurnModel(), DataLoader(customers(), batch_size=16, shuffle=True))
