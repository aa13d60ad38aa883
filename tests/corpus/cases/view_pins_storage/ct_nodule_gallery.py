"""Trains on CT volumes and keeps a tiny thumbnail of every third one for a contact sheet."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


@dataclass
class Gallery:
    thumbnails: dict = field(default_factory=dict)

    def add(self, name, volume):
        centre = volume[16, 28:36, 28:36]
        self.thumbnails[name] = centre if leaky else centre.copy()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    net = nn.Sequential(nn.AvgPool3d(4), nn.Flatten(), nn.Linear(8 * 16 * 16, 2))
    optimizer = torch.optim.Adam(net.parameters())
    gallery = Gallery()
    for scan in range(750):
        volume = rng.random((32, 64, 64), dtype=np.float32)
        optimizer.zero_grad()
        F.cross_entropy(net(torch.from_numpy(volume)[None, None]), torch.tensor([scan % 2])).backward()
        optimizer.step()
        if scan % 3 == 0:
            gallery.add(f"scan-{scan}", volume)
        hooks.step()
    np.save(Path(hooks.workdir, "sheet.npy"), np.stack(list(gallery.thumbnails.values())))
