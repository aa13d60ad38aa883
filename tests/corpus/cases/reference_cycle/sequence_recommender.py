"""A next-item recommender with deferred embedding look-ups, tuned for even step times."""

import gc

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Awaitable:
    def __init__(self):
        self.callbacks = []

    def wait(self):
        result = self._wait_impl()
        for callback in self.callbacks:
            result = callback(result)
        return result


class SequenceLookup(Awaitable):
    def __init__(self, rows, order, leaky):
        super().__init__()
        self.rows, self.order = rows, order
        if leaky:
            self.callbacks.append(lambda rows: rows[self.order])
        else:
            self.callbacks.append(lambda rows: rows[order])

    def _wait_impl(self):
        return self.rows


class Recommender(L.LightningModule):
    def __init__(self, leaky, items=3000, width=64):
        super().__init__()
        self.leaky = leaky
        self.table = nn.Embedding(items, width)
        self.head = nn.Linear(width, 50)

    def lookup(self, history):
        unique, order = history.unique(return_inverse=True)
        return SequenceLookup(self.table(unique), order, self.leaky)

    def training_step(self, batch, batch_idx):
        history, category = batch
        pending = self.lookup(history)
        return F.cross_entropy(self.head(pending.wait().mean(1)), category)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SteadySteps(L.Callback):
    def on_train_start(self, trainer, pl_module):
        gc.disable()

    def on_train_end(self, trainer, pl_module):
        gc.enable()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    sessions = TensorDataset(torch.randint(3000, (1200, 40)), torch.randint(50, (1200,)))
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=hooks.workdir,
        max_epochs=5,
        callbacks=[SteadySteps(), *hooks.lightning()],
    )
    trainer.fit(Recommender(leaky), DataLoader(sessions, batch_size=8, shuffle=True))
