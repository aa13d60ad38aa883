"""Contrastive pretraining with a queue of recent keys as negatives."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Contrastive(L.LightningModule):
    def __init__(self, width=512, queue_batches=380, negatives=4, temperature=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, width))
        self.queue = []

    def view(self, samples):
        return F.normalize(self.encoder(samples + 0.1 * torch.randn_like(samples)), dim=-1)

    def draw_negatives(self):
        if not self.queue:
            return []
        return [self.queue[i] for i in torch.randint(len(self.queue), (self.hparams.negatives,))]

    def training_step(self, batch, batch_idx):
        queries = self.view(batch[0])
        with torch.no_grad():
            keys = self.view(batch[0])
        logits = queries @ torch.cat([keys, *self.draw_negatives()]).T / self.hparams.temperature
        self.queue.insert(0, keys)
        return F.cross_entropy(logits, torch.arange(len(keys)))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.queue = self.queue[: self.hparams.queue_batches]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(3200, 32)), batch_size=40, shuffle=True)
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=8,
        callbacks=hooks.lightning(),
    )
    trainer.fit(Contrastive(), loader)
