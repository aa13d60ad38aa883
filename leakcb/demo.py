"""`leakcb demo`: a small Lightning run with the most common leak there is."""

from __future__ import annotations

import argparse
import logging
import shlex
import shutil
import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from leakcb.integrations.callback import LeakCallback


class Autoencoder(lightning.LightningModule):
    def __init__(self, *, leak: bool) -> None:
        super().__init__()
        self.leak = leak
        self.net = nn.Sequential(nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 1024))
        self.history: dict[str, list[object]] = {"error": []}

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        rebuilt = self.net(batch[0])
        error = (rebuilt - batch[0]).abs().mean()
        if self.leak:
            self.history["error"].append(error)
        else:
            self.history["error"].append(error.item())
        loss = nn.functional.mse_loss(rebuilt, batch[0])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="leakcb demo", description="Train a small model that leaks, and catch it.")
    parser.add_argument("--fixed", action="store_true", help="run the repaired twin")
    parser.add_argument("--log-dir", type=Path, default=Path("leakcb_logs"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    # Only leakcb and the progress bar should speak.
    for name in ("lightning.pytorch.utilities.rank_zero", "pytorch_lightning.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(12_800, 16) @ torch.randn(16, 1024))
    logger = TensorBoardLogger(options.log_dir, name="demo-fixed" if options.fixed else "demo-leak")
    trainer = lightning.Trainer(
        max_epochs=6,
        logger=logger,
        callbacks=[LeakCallback()],
        enable_checkpointing=False,
        enable_model_summary=False,
        devices=1,
    )
    trainer.fit(Autoencoder(leak=not options.fixed), DataLoader(data, batch_size=128, shuffle=True))
    tensorboard = shutil.which("tensorboard", path=str(Path(sys.executable).parent)) or "tensorboard"
    print(f"\nSee the curves: {shlex.join([tensorboard, '--logdir', str(options.log_dir.absolute())])}")
    return 0
