"""A Lightning module that never clears its validation outputs.

python examples/lightning_trainer.py                  # leaks
python examples/lightning_trainer.py --policy abort   # saves a checkpoint and stops
python examples/lightning_trainer.py --fixed          # the repair
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from leakcb import LeakCallback


class Classifier(lightning.LightningModule):
    def __init__(self, *, fixed: bool) -> None:
        super().__init__()
        self.fixed = fixed
        self.net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1000))
        self.val_outputs = []

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_outputs.append({"logits": self.net(batch[0]), "labels": batch[1]})

    def on_validation_epoch_end(self):
        hits = [output["logits"].argmax(1) == output["labels"] for output in self.val_outputs]
        self.log("accuracy", torch.cat(hits).float().mean())
        if self.fixed:
            self.val_outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def loader(rows: int) -> DataLoader:
    inputs = torch.randn(rows, 32)
    return DataLoader(TensorDataset(inputs, inputs.argmax(1)), batch_size=64)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--policy", default="warn", help="a preset or a YAML file")
    options = parser.parse_args()
    trainer = lightning.Trainer(max_epochs=10, devices=1, callbacks=[LeakCallback(options.policy)])
    trainer.fit(Classifier(fixed=options.fixed), loader(3200), loader(640))
