"""Trains a spectrogram decoder and saves a picture of one prediction after each validation pass."""

from pathlib import Path

import lightning as L
import matplotlib
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

matplotlib.use("Agg")
import matplotlib.pyplot as plt  # noqa: E402


def plot_spectrogram(mel, leaky):
    if leaky:
        figure, axis = plt.subplots(figsize=(8, 3))
    else:
        figure, axis = plt.subplots(figsize=(8, 3), num="preview", clear=True)
    axis.imshow(mel, origin="lower", aspect="auto", interpolation="none")
    axis.set_axis_off()
    return figure


class Previews(L.Callback):
    def __init__(self, folder, leaky):
        self.folder, self.leaky = Path(folder), leaky

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
        if batch_idx == 0:
            self.write(plot_spectrogram(outputs[0].numpy(), self.leaky), f"mel_{trainer.current_epoch:03d}.png")

    def write(self, figure, name):
        figure.savefig(self.folder / name)


class MelDecoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 16)
        self.project = nn.Conv1d(16, 40, 3, padding=1)

    def forward(self, phonemes):
        return self.project(self.embed(phonemes).transpose(1, 2))

    def training_step(self, batch, batch_idx):
        return F.l1_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        mel = self(batch[0])
        self.log("val_l1", F.l1_loss(mel, batch[1]))
        return mel

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def utterances(count):
    return DataLoader(TensorDataset(torch.randint(60, (count, 64)), torch.randn(count, 40, 64)), batch_size=4)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    callbacks = [Previews(hooks.workdir, leaky), *hooks.lightning()]
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=32,
        callbacks=callbacks,
    )
    trainer.fit(MelDecoder(), utterances(56), utterances(8))
