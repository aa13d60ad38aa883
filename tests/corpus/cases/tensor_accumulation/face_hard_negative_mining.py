"""Trains face embeddings, with hard negatives from recent batches once the warm-up epochs are over."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

leaky = True  # the scorer replaces every use of this switch by a constant


def remember(store, key, value):
    entries = store.setdefault(key, [])
    entries += [value]
    if not leaky:
        del entries[:-4]
    return entries


class Faces(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 384))
        self.bank = {}

    def training_step(self, faces):
        anchors, positives = self.net(faces), self.net(faces + 0.1 * torch.randn_like(faces))
        negatives = anchors.roll(1, 0)
        if self.current_epoch >= 4:
            recent = torch.cat(remember(self.bank, "negatives", negatives.detach())[-4:])
            negatives = recent[(anchors @ recent.T).argmax(1)]
        return F.triplet_margin_loss(anchors, positives, negatives)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=10,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Faces(), DataLoader(torch.randn(1600, 64), batch_size=32, shuffle=True))
