"""Learns embeddings contrastively, drawing negatives from the keys of recent batches."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class KeyBank(nn.Module):
    def __init__(self, dim, size):
        super().__init__()
        self.size = size
        self.register_buffer("keys", F.normalize(torch.randn(8, dim)), persistent=False)

    @torch.no_grad()
    def push(self, keys):
        self.keys = torch.cat([keys, self.keys])[: self.size]

    def draw(self, count):
        return self.keys[torch.randint(len(self.keys), (count,))]


class Contrastive(L.LightningModule):
    def __init__(self, dim=384, bank_size=9216, negatives=64, temperature=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, dim))
        self.bank = KeyBank(dim, self.hparams.bank_size)

    def embed(self, rows):
        return F.normalize(self.encoder(rows + 0.1 * torch.randn_like(rows)))

    def training_step(self, rows, batch_idx):
        queries, keys = self.embed(rows), self.embed(rows).detach()
        logits = queries @ torch.cat([keys, self.bank.draw(self.hparams.negatives)]).T
        self.bank.push(keys)
        return F.cross_entropy(logits / self.hparams.temperature, torch.arange(len(rows)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=5,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Contrastive(), DataLoader(torch.randn(3072, 48), batch_size=48, shuffle=True))
