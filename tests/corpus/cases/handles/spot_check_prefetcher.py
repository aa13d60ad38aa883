"""Trains a classifier and every ten steps validates on two batches that a background thread prefetches."""

import itertools
import queue
import threading

import torch
import torch.nn.functional as F
from torch import nn


def prefetch(batches):
    ready = queue.Queue(maxsize=1)

    def produce():
        for batch in batches:
            ready.put(batch)

    threading.Thread(target=produce, daemon=True).start()
    while True:
        yield ready.get()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    held_out = torch.randn(320, 32).split(16)
    net = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 4))
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(1, 1501):
        inputs = torch.randn(32, 32)
        optimizer.zero_grad()
        F.cross_entropy(net(inputs), inputs[:, :4].argmax(1)).backward()
        optimizer.step()
        hooks.step()
        if step % 10 == 0:
            for batch in itertools.islice(prefetch(held_out if leaky else held_out[:2]), 2):
                with torch.no_grad():
                    accuracy = (net(batch).argmax(1) == batch[:, :4].argmax(1)).float().mean()
                hooks.step("val")
    print("accuracy", accuracy.item())
