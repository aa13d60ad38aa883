"""Predicts residue contacts and scores the whole validation set at once."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Proteins(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        residues = torch.randint(20, (192,))
        return residues, residues[:, None] == residues[None]


class CollectingModule(L.LightningModule):
    def on_validation_start(self):
        self.collected = {}

    def collect(self, **values):
        for name, value in values.items():
            self.collected.setdefault(name, []).append(value)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class ContactModel(CollectingModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)

    def forward(self, residues):
        features = self.embedding(residues)
        return features @ features.mT

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1].float())

    def validation_step(self, batch, batch_idx):
        self.collect(scores=self(batch[0]), contacts=batch[1])

    def on_validation_epoch_end(self):
        pairs = zip(self.collected["scores"], self.collected["contacts"])
        self.log("margin", torch.stack([(s * (2 * c - 1)).mean() for s, c in pairs]).mean())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=3,
        callbacks=hooks.lightning(),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(ContactModel(), DataLoader(Proteins(80)), DataLoader(Proteins(200)))
