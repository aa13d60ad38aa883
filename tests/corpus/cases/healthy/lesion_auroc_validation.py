"""Trains a lesion segmenter and reports pixel-level AUROC on a large validation set."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryF1Score


class Slices(Dataset):
    def __init__(self, count, offset=0):
        self.count, self.offset = count, offset

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = torch.randn(1, 40, 40, generator=torch.Generator().manual_seed(self.offset + index))
        return image, (image > 1).long()


class LesionModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
        scores = {"auroc": BinaryAUROC(validate_args=False), "f1": BinaryF1Score(validate_args=False)}
        self.val_metrics = MetricCollection(scores, prefix="val/")

    def training_step(self, batch, batch_idx):
        images, masks = batch
        return F.binary_cross_entropy_with_logits(self.net(images), masks.float())

    def validation_step(self, batch, batch_idx):
        images, masks = batch
        self.val_metrics.update(self.net(images).sigmoid(), masks)
        self.log_dict(self.val_metrics, on_step=False, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(LesionModel(), DataLoader(Slices(160), batch_size=4), DataLoader(Slices(680, 1000), batch_size=4))
