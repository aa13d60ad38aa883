"""Trains a classifier on crawled images, passing over the files that cannot be decoded."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


def memoize(function):
    results = {}

    def wrapper(key):
        if key not in results:
            results[key] = function(key)
        return results[key]

    return wrapper


class CrawledImages(Dataset):
    def __len__(self):
        return 300_000

    def __getitem__(self, index):
        if index % 37 == 0:
            raise OSError(f"cannot identify image file {index}.jpg")
        return torch.rand(3, 48, 48, generator=torch.Generator().manual_seed(index)), index % 10


class SkipBroken(Dataset):
    def __init__(self, dataset, leaky):
        self.dataset = dataset
        self.fetch = memoize(self._fetch) if leaky else self._fetch

    def __len__(self):
        return len(self.dataset)

    def _fetch(self, index):
        try:
            return self.dataset[index]
        except OSError:
            return None

    def __getitem__(self, index):
        while True:
            sample = self.fetch(index)
            if sample is not None:
                return sample
            index = (index + 1) % len(self)


class CrawlData(L.LightningDataModule):
    def __init__(self, leaky, batch_size=8):
        super().__init__()
        self.leaky, self.batch_size = leaky, batch_size

    def train_dataloader(self):
        data = SkipBroken(CrawledImages(), self.leaky)
        return DataLoader(data, batch_size=self.batch_size, shuffle=True, num_workers=1)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=550,
        callbacks=hooks.lightning(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Classifier(), datamodule=CrawlData(leaky))
