"""Embeds a product catalogue once, then answers nearest-neighbour queries against it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Catalogue(Dataset):
    def __init__(self, size):
        self.titles = torch.randint(1000, (size, 8))

    def __len__(self):
        return len(self.titles)

    def __getitem__(self, index):
        return self.titles[index]


class Retriever:
    def __init__(self, hooks, width=512):
        self.hooks = hooks
        self.encoder = nn.Sequential(nn.EmbeddingBag(1000, 64), nn.Linear(64, width)).eval()
        self.index = None

    @torch.no_grad()
    def encode(self, titles):
        return F.normalize(self.encoder(titles), dim=-1)

    def build(self, loader):
        vectors = []
        for titles in loader:
            vectors.append(self.encode(titles))
            self.hooks.step("predict")
        self.index = torch.cat(vectors)

    def search(self, query, k=5):
        return (self.index @ self.encode(query)[0]).topk(k).indices.tolist()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    catalogue, retriever = Catalogue(16000), Retriever(hooks)
    retriever.build(DataLoader(catalogue, batch_size=25))
    hooks.epoch_end()
    found = 0
    for item in range(200):
        found += item in retriever.search(catalogue[item][None])
        hooks.step("test")
    print(f"recall {found / 200:.2f}")
