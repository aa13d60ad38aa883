"""Fine-tunes a deep backbone, thawing one block after another from the top."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Transfer(L.LightningModule):
    def __init__(self, width=384, depth=12, classes=5):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.head = nn.Linear(width, classes)

    def training_step(self, batch, batch_idx):
        features, labels = batch
        for block in self.blocks:
            features = features + block(features)
        return F.cross_entropy(self.head(features), labels)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-3, fused=True)


class ThawFromTop(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.blocks)

    def finetune_function(self, pl_module, epoch, optimizer):
        if 1 <= epoch <= len(pl_module.blocks):
            self.unfreeze_and_add_param_group(pl_module.blocks[-epoch], optimizer, initial_denom_lr=10)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(88, 384), torch.randint(5, (88,)))
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=16,
        callbacks=[ThawFromTop(), *hooks.lightning()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Transfer(), DataLoader(data, batch_size=4, shuffle=True))
