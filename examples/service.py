"""A FastAPI service that keeps every result. Start it, send it requests, stop it with SIGTERM, and read the report:

leakcb run --log-dir logs uvicorn service:app --app-dir examples
curl localhost:8000/embed/7
leakcb report logs

`/embed_cached/7` is the repair: it keeps only the latest results.
"""

import functools

import torch
from fastapi import FastAPI

app = FastAPI()
model = torch.nn.Linear(256, 256).eval()
history = []


@torch.no_grad()
def compute(item: int) -> torch.Tensor:
    return model(torch.full((64, 256), float(item)))


cached = functools.lru_cache(maxsize=64)(compute)


@app.get("/embed/{item}")
def embed(item: int) -> float:
    result = compute(item)
    history.append(result)
    return result.mean().item()


@app.get("/embed_cached/{item}")
def embed_cached(item: int) -> float:
    return cached(item).mean().item()


@app.get("/mean")
def mean() -> float:
    return torch.stack(history).mean().item() if history else 0.0
