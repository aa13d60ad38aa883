"""Segments land cover in satellite chips and reports calibration and overlap after each epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassCalibrationError, MulticlassJaccardIndex

CLASSES = 4


class Chips(L.LightningDataModule):
    def __init__(self, size=48):
        super().__init__()
        self.size = size

    def loader(self, count, batch_size):
        images = torch.randn(count, CLASSES, self.size, self.size)
        return DataLoader(TensorDataset(images, images.argmax(1)), batch_size=batch_size)

    def train_dataloader(self):
        return self.loader(16, 1)

    def val_dataloader(self):
        return self.loader(48, 6)


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Conv2d(CLASSES, CLASSES, 1)

    def training_step(self, batch, batch_idx):
        image, mask = batch
        return F.cross_entropy(self.net(image), mask)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class LandCover(Segmenter):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        metrics = {"iou": MulticlassJaccardIndex(CLASSES), "ece": MulticlassCalibrationError(CLASSES)}
        self.val_metrics = MetricCollection(metrics, prefix="val_")

    def validation_step(self, batch, batch_idx):
        image, mask = batch
        logits = self.net(image)
        self.val_metrics.update(logits.softmax(1), mask)

    def on_validation_epoch_end(self):
        self.log_dict(self.val_metrics.compute())
        if not self.leaky:
            self.val_metrics.reset()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=14,
        callbacks=hooks.lightning(),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(LandCover(leaky), datamodule=Chips())
