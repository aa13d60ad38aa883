"""Embeds a product catalogue into one matrix for nearest-neighbour search, with Accelerate."""

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Catalogue(Dataset):
    def __init__(self, products):
        self.products = products

    def __len__(self):
        return self.products

    def __getitem__(self, index):
        return index, torch.randint(2000, (12,))


class FlatIndex:
    def __init__(self, rows, dim):
        self.vectors = np.empty((rows, dim), dtype=np.float32)

    def add(self, ids, vectors):
        self.vectors[ids.numpy()] = F.normalize(vectors).numpy()

    def search(self, query, k=5):
        return np.argsort(self.vectors @ query)[-k:]


def build_encoder(dim):
    return nn.Sequential(nn.EmbeddingBag(2000, 32), nn.Linear(32, dim)).eval()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True)
    catalogue = Catalogue(12000)
    encoder, loader = accelerator.prepare(build_encoder(1536), DataLoader(catalogue, batch_size=12))
    index = FlatIndex(len(catalogue), 1536)
    for ids, titles in loader:
        with torch.no_grad():
            index.add(*accelerator.gather_for_metrics((ids, encoder(titles))))
        hooks.step("predict")
    print(index.search(index.vectors[0]))
