"""Finds the closest catalogue item for each batch of queries by brute-force similarity."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH = 16


class Matcher(nn.Module):
    def __init__(self, items):
        super().__init__()
        self.project = nn.Linear(24, 16)
        self.register_buffer("catalogue", F.normalize(torch.randn(items, 16), dim=1))

    def forward(self, queries):
        similarity = self.project(queries) @ self.catalogue.T
        return similarity.argmax(1)


@torch.no_grad()
def match_all(matcher, loader, hooks, leaky):
    matches = [] if leaky else torch.zeros(len(loader), BATCH, dtype=torch.long)
    for index, (queries,) in enumerate(loader):
        if leaky:
            matches.append(matcher(queries))
        else:
            matches[index] = matcher(queries)
        hooks.step("predict")
    return torch.cat(matches) if leaky else matches.flatten()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(600 * BATCH, 24)), batch_size=BATCH)
    match_all(Matcher(16384).eval(), loader, hooks, leaky)
