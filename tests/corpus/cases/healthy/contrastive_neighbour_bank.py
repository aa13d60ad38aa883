"""Contrastive pre-training in Lightning with extra negatives drawn from a bank of recent embeddings."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class SupportBank(nn.Module):
    def __init__(self, dim, size):
        super().__init__()
        self.size = size
        self.register_buffer("entries", torch.empty(0, dim), persistent=False)

    @torch.no_grad()
    def push(self, embeddings):
        self.entries = torch.cat([embeddings, self.entries[: self.size - len(embeddings)]])

    def sample(self, count):
        if not len(self.entries):
            return self.entries
        return self.entries[torch.randint(len(self.entries), (count,))]


class Contrastive(L.LightningModule):
    def __init__(self, dim=512, bank_size=3840, temperature=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(40, 32), nn.ReLU(), nn.Linear(32, dim))
        self.bank = SupportBank(self.hparams.dim, self.hparams.bank_size)

    def embed(self, x):
        return F.normalize(self.encoder(x + 0.1 * torch.randn_like(x)), dim=-1)

    def training_step(self, batch, batch_idx):
        anchors, positives = self.embed(batch[0]), self.embed(batch[0])
        logits = anchors @ torch.cat([positives, self.bank.sample(64)]).T / self.hparams.temperature
        self.bank.push(positives)
        return F.cross_entropy(logits, torch.arange(len(anchors)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(1600, 40)), batch_size=16, shuffle=True)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=4,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Contrastive(), loader)
