"""Trains on random patches of CT scans; each scan is decoded and normalised once."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class ScanLibrary:
    def __init__(self, count):
        self.ids = [f"case_{number:03d}" for number in range(count)]
        self._decoded = {}

    def decode(self, scan_id):
        volume = torch.rand(40, 48, 48, generator=torch.Generator().manual_seed(int(scan_id[-3:])))
        return (volume - 0.5) / 0.29

    def __getitem__(self, scan_id):
        try:
            return self._decoded[scan_id]
        except KeyError:
            volume = self._decoded[scan_id] = self.decode(scan_id)
            return volume


class Patches(Dataset):
    def __init__(self, library, per_epoch):
        self.library, self.per_epoch = library, per_epoch

    def __len__(self):
        return self.per_epoch

    def __getitem__(self, index):
        scan, z, y, x = (torch.randint(high, ()).item() for high in (len(self.library.ids), 32, 40, 40))
        return self.library[self.library.ids[scan]][z : z + 8, y : y + 8, x : x + 8].flatten()


class Denoiser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 512))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch + 0.1 * torch.randn_like(batch)), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=10,
        callbacks=hooks.lightning(),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Denoiser(), DataLoader(Patches(ScanLibrary(160), per_epoch=80)))
