"""Trains a small segmentation network and computes a Dice score over the validation set after each epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_scans(count):
    scans = F.avg_pool2d(torch.randn(count, 1, 36, 36), 5, stride=1)
    return TensorDataset(scans, (scans > 0.1).float())


class Segmenter(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
        self.val_outputs = []

    def training_step(self, batch, batch_idx):
        scans, masks = batch
        return F.binary_cross_entropy_with_logits(self.net(scans), masks)

    def validation_step(self, batch, batch_idx):
        scans, masks = batch
        self.val_outputs.append({"probability": self.net(scans).sigmoid(), "mask": masks})

    def on_validation_epoch_end(self):
        overlap = sum((out["probability"] * out["mask"]).sum() for out in self.val_outputs)
        area = sum(out["probability"].sum() + out["mask"].sum() for out in self.val_outputs)
        self.log("dice", 2 * overlap / area)
        if not self.leaky:
            self.val_outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    train, val = DataLoader(make_scans(96), batch_size=8, shuffle=True), DataLoader(make_scans(96), batch_size=16)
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
    trainer.fit(Segmenter(leaky), train, val)
