"""Pre-trains an autoencoder on satellite chips and saves a picture of one reconstruction after each epoch."""

from pathlib import Path

import lightning as L
import matplotlib
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class ChipAutoencoder(L.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, width, 4, stride=4), nn.GELU())
        self.decoder = nn.ConvTranspose2d(width, 3, 4, stride=4)

    def forward(self, chips):
        return self.decoder(self.encoder(chips))

    def training_step(self, chips, batch_idx):
        return F.mse_loss(self(F.dropout2d(chips, 0.1)), chips)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


class ReconstructionPreview(L.Callback):
    def __init__(self, folder, scene, leaky):
        self.leaky = leaky
        self.folder, self.scene = Path(folder), scene
        if not leaky:
            self.panel = None

    def on_train_epoch_end(self, trainer, pl_module):
        with torch.no_grad():
            restored = pl_module(self.scene)
        if not self.leaky:
            if self.panel is not None:
                self.panel.set_data(restored.permute(1, 2, 0).clamp(0, 1).numpy())
                self.panel.figure.savefig(self.folder / f"epoch_{trainer.current_epoch}.png")
                return
        figure, axes = plt.subplots(1, 2, figsize=(6, 3))
        for axis, image in zip(axes, (self.scene, restored)):
            axis.imshow(image.permute(1, 2, 0).clamp(0, 1).numpy())
            axis.set_axis_off()
        figure.savefig(self.folder / f"epoch_{trainer.current_epoch}.png")
        if not self.leaky:
            self.panel = axes[1].images[0]


def run(hooks, leaky: bool) -> None:
    matplotlib.use("Agg")
    torch.manual_seed(0)
    preview = ReconstructionPreview(hooks.workdir, torch.rand(3, 192, 192), leaky)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=20,
        callbacks=[preview, *hooks.lightning()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(ChipAutoencoder(), DataLoader(torch.rand(64, 3, 32, 32), batch_size=4, shuffle=True))
