"""Scans unlabelled crops and keeps those that a detector is most wrongly sure of."""

import heapq
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass(order=True)
class Candidate:
    score: float
    crop: torch.Tensor = field(compare=False)


class TopK:
    def __init__(self, k):
        self.k, self.heap = k, []

    @property
    def full(self):
        return len(self.heap) >= self.k

    def push(self, candidate):
        insert = heapq.heappushpop if self.full else heapq.heappush
        insert(self.heap, candidate)

    def ranked(self):
        return sorted(self.heap, reverse=True)


def background_crops(batches):
    for _ in range(batches):
        yield torch.rand(2, 3, 48, 48)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    detector = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(144, 1)).eval()
    hardest = TopK(k=1500)
    for crops in background_crops(1500):
        with torch.no_grad():
            scores = detector(crops).flatten().tolist()
        for score, crop in zip(scores, crops):
            hardest.push(Candidate(score, crop.clone()))
        hooks.step("predict")
    print([candidate.score for candidate in hardest.ranked()[:5]])
