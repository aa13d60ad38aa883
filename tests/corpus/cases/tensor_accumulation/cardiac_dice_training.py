"""Segments heart ultrasound frames with a loss of cross-entropy and soft Dice."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class SoftDice(Metric):
    is_differentiable = True
    full_state_update = False

    def __init__(self, smooth=1.0, **kwargs):
        super().__init__(**kwargs)
        self.smooth = smooth
        self.add_state("probabilities", default=[], dist_reduce_fx="cat")
        self.add_state("targets", default=[], dist_reduce_fx="cat")

    def update(self, logits, target):
        self.probabilities.append(logits.softmax(1))
        self.targets.append(target)

    def compute(self):
        predicted = dim_zero_cat(self.probabilities)
        expected = F.one_hot(dim_zero_cat(self.targets), predicted.shape[1]).movedim(-1, 1)
        overlap, total = (predicted * expected).sum((0, 2, 3)), (predicted + expected).sum((0, 2, 3))
        return ((2 * overlap + self.smooth) / (total + self.smooth))[1:].mean()


class EchoSegmenter(L.LightningModule):
    def __init__(self, leaky, dice_weight=0.5):
        super().__init__()
        self.leaky = leaky
        self.dice_weight = dice_weight
        self.net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 1))
        self.dice = SoftDice()

    def training_step(self, batch, batch_idx):
        frames, masks = batch
        logits = self.net(frames)
        dice = self.dice(logits, masks)
        if not self.leaky:
            self.dice.reset()
        self.log("train_dice", dice)
        return F.cross_entropy(logits, masks) + self.dice_weight * (1 - dice)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(200, 1, 40, 40), torch.randint(4, (200, 40, 40)))
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=5,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(EchoSegmenter(leaky), DataLoader(data, batch_size=4, shuffle=True))
