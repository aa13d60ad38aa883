"""Click-through model that logs exact train and validation AUROC with torchmetrics; Lightning resets them each epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import BinaryAUROC


class ClickModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
        self.train_auroc, self.val_auroc = BinaryAUROC(validate_args=False), BinaryAUROC(validate_args=False)

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.train_auroc.update(logits.detach().sigmoid(), batch[1])
        self.log("train_auroc", self.train_auroc, on_step=False, on_epoch=True)
        return F.binary_cross_entropy_with_logits(logits, batch[1].float())

    def validation_step(self, batch, batch_idx):
        self.val_auroc.update(self.net(batch[0]).sigmoid(), batch[1])
        self.log("val_auroc", self.val_auroc)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Clicks(Dataset):
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return self.batches

    def __getitem__(self, i):
        x = torch.randn(1024, 16)
        return x, (x[:, 0] + torch.randn(1024) > 0).long()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=6,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(ClickModel(), DataLoader(Clicks(150), batch_size=None), DataLoader(Clicks(60), batch_size=None))
