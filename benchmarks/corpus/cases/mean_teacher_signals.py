"""Trains a signal classifier with labels only, then from the fifth epoch adds a teacher and tracks how well the two agree."""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WARMUP_EPOCHS = 4


def make_smoother(decay):
    smoothed = 0.0

    def update(value):
        nonlocal smoothed
        smoothed = decay * smoothed + (1 - decay) * value
        return smoothed

    return update


class MeanTeacher(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.student = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 8))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.track_agreement = make_smoother(0.98)

    def training_step(self, batch, batch_idx):
        signals, labels = batch
        logits = self.student(signals)
        loss = F.cross_entropy(logits, labels)
        if self.current_epoch >= WARMUP_EPOCHS:
            targets = self.teacher(signals)
            loss = loss + 0.1 * F.mse_loss(logits, targets)
            agreement = F.cosine_similarity(self.student(signals + 0.1 * torch.randn_like(signals)), targets).mean()
            self.log("agreement", self.track_agreement(agreement if self.leaky else agreement.item()))
        return loss

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters()):
            slow.lerp_(fast, 0.01)

    def configure_optimizers(self):
        return torch.optim.SGD(self.student.parameters(), lr=0.05)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    signals = torch.randn(2400, 128)
    loader = DataLoader(TensorDataset(signals, signals[:, :8].argmax(1)), batch_size=32, shuffle=True)
    trainer = L.Trainer(
        max_epochs=8,
        accelerator="cpu",
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(MeanTeacher(leaky), loader)
