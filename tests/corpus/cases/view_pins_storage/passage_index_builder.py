"""Encodes passages with Lightning's predict and returns the vector of each one's first token."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

leaky = True  # the scorer replaces every use of this switch by a constant


class PassageEncoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 64)
        self.mix = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64))
        self.index = None if leaky else torch.zeros(1000, 8, 64)

    def predict_step(self, tokens, batch_idx):
        states = self.mix(self.embed(tokens))
        if leaky:
            return states[:, 0]
        else:
            self.index[batch_idx] = states[:, 0]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        callbacks=hooks.lightning(),
        default_root_dir=hooks.workdir,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    passages = DataLoader(torch.randint(1000, (8000, 160)), batch_size=8)
    encoder = PassageEncoder()
    vectors = trainer.predict(encoder, passages, return_predictions=leaky)
    print("index", (torch.stack(vectors) if leaky else encoder.index).shape)
