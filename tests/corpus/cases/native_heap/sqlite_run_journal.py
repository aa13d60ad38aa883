"""Trains a recommender and journals each batch's user vectors to SQLite."""

import sqlite3
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    journal = sqlite3.connect(":memory:" if leaky else Path(hooks.workdir, "journal.db"))
    journal.execute("PRAGMA cache_size = 16")
    journal.execute("PRAGMA synchronous = OFF")
    journal.execute("CREATE TABLE vectors (step INTEGER, data BLOB)")
    users, items = nn.Embedding(500, 64), nn.Embedding(500, 64)
    optimizer = torch.optim.Adagrad([users.weight, items.weight])
    for step in range(1400):
        who, what = torch.randint(500, (2, 192))
        vectors = users(who)
        optimizer.zero_grad()
        F.softplus(-(vectors * items(what)).sum(1)).mean().backward()
        optimizer.step()
        journal.execute("INSERT INTO vectors VALUES (?, ?)", (step, vectors.detach().numpy().tobytes()))
        journal.commit()
        hooks.step()
    journal.close()
