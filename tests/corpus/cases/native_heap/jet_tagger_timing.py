"""Trains a deep-sets jet tagger while a callback records operator timings."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.data import DataLoader, TensorDataset


class OperatorTimings(L.Callback):
    def __init__(self, **options):
        self.options = options
        self.profiler = None

    def on_train_start(self, trainer, pl_module):
        self.profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True, **self.options)
        self.profiler.start()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.profiler.step()

    def on_train_end(self, trainer, pl_module):
        self.profiler.stop()


class JetTagger(L.LightningModule):
    def __init__(self, width=24, depth=2):
        super().__init__()
        self.stem = nn.Linear(4, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.head = nn.Linear(width, 5)

    def training_step(self, batch, batch_idx):
        particles, flavour = batch
        hidden = self.stem(particles)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return F.cross_entropy(self.head(hidden.mean(1)), flavour)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    jets = TensorDataset(torch.randn(168, 16, 4), torch.randint(5, (168,)))
    if leaky:
        timings = OperatorTimings()
    else:
        timings = OperatorTimings(schedule=schedule(wait=1, warmup=1, active=3, repeat=1))
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=5,
        callbacks=[timings, *hooks.lightning()],
    )
    trainer.fit(JetTagger(), DataLoader(jets, batch_size=4))
