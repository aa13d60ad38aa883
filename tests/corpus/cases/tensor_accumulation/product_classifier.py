"""Classifies products into a large taxonomy and reports top-5 accuracy after each epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Products(L.LightningDataModule):
    def __init__(self, classes):
        super().__init__()
        self.sets = {
            name: TensorDataset(torch.randn(size, 32), torch.randint(classes, (size,)))
            for name, size in {"train": 480, "val": 768}.items()
        }

    def train_dataloader(self):
        return DataLoader(self.sets["train"], batch_size=16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.sets["val"], batch_size=64)


class BaseTask(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.eval_outputs = []

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return F.cross_entropy(self(features), labels)

    def validation_step(self, batch, batch_idx):
        features, labels = batch
        self.eval_outputs.append({"logits": self(features), "labels": labels})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


class TaxonomyTask(BaseTask):
    def __init__(self, classes, leaky):
        super().__init__()
        self.leaky = leaky
        self.net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, classes))

    def forward(self, features):
        return self.net(features)

    def on_validation_epoch_end(self):
        hits = [(out["logits"].topk(5).indices == out["labels"][:, None]).any(1) for out in self.eval_outputs]
        self.log("val_top5", torch.cat(hits).float().mean())
        if not self.leaky:
            self.eval_outputs.clear()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=14,
        callbacks=hooks.lightning(),
    )
    trainer.fit(TaxonomyTask(1200, leaky), datamodule=Products(1200))
