"""Embeds a finite document collection and returns all the vectors, which is the purpose of the job."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@torch.no_grad()
def embed_all(encoder, loader, hooks):
    vectors = []
    for (features,) in loader:
        vectors.append(encoder(features))
        hooks.step("predict")
    return torch.cat(vectors)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 384)).eval()
    embed_all(encoder, DataLoader(TensorDataset(torch.randn(500 * 64, 64)), batch_size=64), hooks)
