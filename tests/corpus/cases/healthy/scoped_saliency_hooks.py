"""Trains while probing gradients with hooks that last for one epoch, and saves the probes from a short-lived thread."""

import contextlib
import threading
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def probe(weight, norms):
    direction = torch.randn_like(weight)
    return weight.register_hook(lambda grad: norms.append(float((grad * direction).sum())))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for epoch in range(26):
        norms = []
        with contextlib.ExitStack() as scope:
            for _ in range(40):
                scope.enter_context(probe(net[0].weight, norms))
                optimizer.zero_grad()
                F.cross_entropy(net(torch.randn(32, 128)), torch.randint(4, (32,))).backward()
                optimizer.step()
                hooks.step()
        saver = threading.Thread(target=np.save, args=(Path(hooks.workdir, f"probes-{epoch}.npy"), norms))
        saver.start()
        saver.join()
        hooks.epoch_end()
