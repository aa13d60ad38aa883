"""Fine-tunes a pretrained stack from the top down, thawing one more block every epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class TopDown(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone)

    def finetune_function(self, pl_module, epoch, optimizer):
        if 1 <= epoch <= len(pl_module.backbone):
            self.unfreeze_and_add_param_group(pl_module.backbone[-epoch], optimizer, lr=1e-4)


class SoundClassifier(L.LightningModule):
    def __init__(self, width=384, depth=12):
        super().__init__()
        self.backbone = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, 10)

    def training_step(self, batch, batch_idx):
        hidden, labels = batch
        for block in self.backbone:
            hidden = hidden + 0.1 * F.gelu(block(hidden))
        return F.cross_entropy(self.head(hidden), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW((p for p in self.parameters() if p.requires_grad), lr=1e-3, fused=True)


def clips(count):
    features = torch.randn(count, 384)
    return TensorDataset(features, features[:, :10].argmax(1))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=18,
        callbacks=[TopDown(), *hooks.lightning()],
    )
    trainer.fit(SoundClassifier(), DataLoader(clips(72), batch_size=4, shuffle=True))
