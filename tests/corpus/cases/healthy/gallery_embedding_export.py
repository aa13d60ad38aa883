"""Embeds a product gallery once and saves the matrix for a search index."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Gallery(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"sku": index, "thumbnail": torch.rand(3, 8, 8)}


class Encoder(nn.Module):
    def __init__(self, dim=768):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(192, 96), nn.GELU(), nn.Linear(96, dim))

    def forward(self, images):
        return F.normalize(self.net(images), dim=-1)


@torch.inference_mode()
def extract(model, loader, on_batch):
    features, skus = [], []
    for batch in loader:
        features.append(model(batch["thumbnail"]).cpu().numpy())
        skus.extend(batch["sku"].tolist())
        on_batch()
    return np.concatenate(features), np.asarray(skus)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(Gallery(11_200), batch_size=16)
    matrix, skus = extract(Encoder().eval(), loader, lambda: hooks.step("predict"))
    np.savez(Path(hooks.workdir, "gallery.npz"), matrix=matrix.astype(np.float16), skus=skus)
