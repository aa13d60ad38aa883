"""Segments scratches on metal parts and logs overlap and ranking quality for each training batch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryJaccardIndex


class Parts(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        mask = torch.zeros(48, 48, dtype=torch.long)
        mask[index % 44 : index % 44 + 3, 8:40] = 1
        return torch.randn(1, 48, 48, generator=generator) + mask, mask


class ScratchNet(L.LightningModule):
    def __init__(self, leaky, width=4):
        super().__init__()
        self.leaky = leaky
        self.net = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 1, 1))
        self.scores = MetricCollection(
            {"iou": BinaryJaccardIndex(validate_args=False), "auroc": BinaryAUROC(validate_args=False)},
            prefix="train/",
        )

    def training_step(self, batch, batch_idx):
        images, masks = batch
        logits = self.net(images).squeeze(1)
        values = self.scores(logits.detach().sigmoid(), masks)
        self.log_dict(values, on_step=True, on_epoch=False)
        if not self.leaky:
            self.scores.reset()
        return F.binary_cross_entropy_with_logits(logits, masks.float())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=5,
        callbacks=hooks.lightning(),
    )
    trainer.fit(ScratchNet(leaky), DataLoader(Parts(), batch_size=4, shuffle=True))
