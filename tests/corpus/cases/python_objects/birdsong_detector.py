"""Trains a call detector on audio clips and now and then saves a clip's spectrogram for review."""

from pathlib import Path

import lightning as L
import matplotlib
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Spectrogram:
    def __init__(self, values):
        self.values = values

    @classmethod
    def from_audio(cls, audio):
        return cls(torch.stft(audio, 64, window=torch.hann_window(64), return_complex=True).abs().log1p())

    def plot(self, fname, leaky):
        plt.figure(figsize=(8, 5), dpi=100)
        plt.imshow(self.values, origin="lower", aspect="auto")
        plt.axis("off")
        plt.savefig(fname)
        if not leaky:
            plt.close()


class Detector(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(33, 32), nn.ReLU(), nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        audio, present = batch
        logits = self.net(Spectrogram.from_audio(audio).values.mean(-1))
        return F.binary_cross_entropy_with_logits(logits, present)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class ReviewSamples(L.Callback):
    def __init__(self, folder, leaky, every=16):
        self.folder, self.leaky, self.every = Path(folder), leaky, every

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx % self.every == 0:
            spectrogram = Spectrogram.from_audio(batch[0][0])
            spectrogram.plot(self.folder / f"step_{trainer.global_step}.jpg", self.leaky)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    matplotlib.use("Agg")
    clips = TensorDataset(torch.randn(320, 512), torch.randint(2, (320, 1)).float())
    callbacks = [ReviewSamples(hooks.workdir, leaky), *hooks.lightning()]
    trainer = L.Trainer(
        max_epochs=5,
        callbacks=callbacks,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Detector(), DataLoader(clips, batch_size=4))
