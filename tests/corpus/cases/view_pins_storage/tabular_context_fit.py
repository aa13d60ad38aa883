"""Encodes each customer's table once for an in-context tabular model whose test rows attend to a single head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Context:
    keys: torch.Tensor
    values: torch.Tensor


class RowAttention(nn.Module):
    def __init__(self, leaky, features=24, heads=64, dim=4):
        super().__init__()
        self.leaky, self.heads, self.dim = leaky, heads, dim
        self.kv = nn.Linear(features, 2 * heads * dim)
        self.query = nn.Linear(features, dim)
        self.head = nn.Linear(dim, 2)

    def encode(self, rows):
        if self.leaky:
            k, v = self.kv(rows).view(len(rows), 2, self.heads, self.dim).permute(1, 2, 0, 3)
            return Context(keys=k[:1].detach(), values=v[:1].detach())
        else:
            weight = self.kv.weight.view(2, self.heads, self.dim, -1)[:, :1]
            k, v = rows @ weight.mT + self.kv.bias.view(2, self.heads, 1, self.dim)[:, :1]
            return Context(keys=k, values=v)

    def forward(self, rows, context):
        return self.head(F.scaled_dot_product_attention(self.query(rows)[None], context.keys, context.values))


class TableService:
    def __init__(self, attention):
        self.attention = attention.eval()
        self.contexts = {}

    @torch.no_grad()
    def fit(self, table_id, rows):
        self.contexts[table_id] = self.attention.encode(rows)

    @torch.no_grad()
    def predict(self, table_id, rows):
        return self.attention(rows, self.contexts[table_id]).argmax(-1).tolist()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    service = TableService(RowAttention(leaky))
    tables = [f"customer-{number}" for number in range(500)]
    for table_id in tables:
        service.fit(table_id, torch.randn(32, 24))
        service.predict(table_id, torch.randn(8, 24))
        hooks.step("predict")
