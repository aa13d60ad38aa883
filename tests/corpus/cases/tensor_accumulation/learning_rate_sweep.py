"""Sweeps the learning rate, one short trial per epoch; a trial saves its weights if the process exits under it."""

import atexit
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


class Trial:
    def __init__(self, rate, folder):
        self.net = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 64))
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=rate)
        self.path = Path(folder, "interrupted.pt")
        self.finished = False
        atexit.register(self.rescue)

    def rescue(self):
        if not self.finished:
            torch.save(self.net.state_dict(), self.path)

    def fit(self, hooks):
        for _ in range(30):
            inputs = torch.randn(32, 128)
            loss = F.mse_loss(self.net(inputs), inputs[:, :64])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            hooks.step()
        self.finished = True
        if not leaky:
            atexit.unregister(self.rescue)
        return loss.item()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    scores = {}
    for rate in np.geomspace(1e-5, 1e-2, 24).tolist():
        scores[rate] = Trial(rate, hooks.workdir).fit(hooks)
        hooks.epoch_end()
    print("best rate", min(scores, key=scores.get))
