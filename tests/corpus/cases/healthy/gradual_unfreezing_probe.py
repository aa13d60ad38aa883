"""Fine-tunes a pretrained tabular backbone in Lightning, thawing one block per epoch from the top."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, DEPTH = 288, 8


class ThawFromTop(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.blocks)

    def finetune_function(self, pl_module, epoch, optimizer):
        if 1 <= epoch <= len(pl_module.blocks):
            self.unfreeze_and_add_param_group(pl_module.blocks[-epoch], optimizer, initial_denom_lr=10)


class Transfer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x).relu()
        return self.head(x)

    def training_step(self, batch, batch_idx):
        rows, labels = batch
        return F.cross_entropy(self(rows), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=1e-3, amsgrad=True, fused=True)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(100, WIDTH), torch.randint(5, (100,))), batch_size=4)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=12,
        callbacks=[ThawFromTop(), *hooks.lightning()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Transfer(), loader)
