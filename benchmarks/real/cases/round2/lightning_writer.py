import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import nn
from torch.utils.data import DataLoader

L.seed_everything(0)


class Embedder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 2048))

    def forward(self, x):
        return self.net(x)


class Writer(BasePredictionWriter):
    def __init__(self, folder):
        super().__init__("batch")
        self.folder = folder

    def write_on_batch_end(self, trainer, module, prediction, indices, batch, index, loader_index):
        torch.save(prediction.half(), self.folder / f"{index:05}.pt")


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=[Writer(folder)])
    options = {"return_predictions": False} if "--no-return" in sys.argv else {}
    trainer.predict(Embedder(), DataLoader(torch.randn(12800, 64), batch_size=32), **options)
    files = sorted(folder.glob("*.pt"))
    print(len(files), f"files, last mean {torch.load(files[-1]).float().abs().mean():.5f}")
