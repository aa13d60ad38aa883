"""Trains a detector head on an image pyramid that a recursive helper builds."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

leaky = True  # the scorer replaces every use of this switch by a constant


def pyramid(image, depth, levels=[] if leaky else None):
    levels = [] if levels is None else levels
    levels.append(image)
    return levels if depth == 1 else pyramid(F.avg_pool2d(image, 2), depth - 1, levels)


class Detector(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 4, 3, padding=1)

    def training_step(self, images):
        scores = [self.head(level).mean() for level in pyramid(images, 3)[-3:]]
        return torch.stack(scores).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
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
    trainer.fit(Detector(), DataLoader(torch.rand(280, 3, 32, 32), batch_size=4))
