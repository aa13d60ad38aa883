"""Registers the photographs of a scene one by one while refining a shared exposure curve."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn


@dataclass
class View:
    name: str
    image: Image.Image
    aspect: float


def capture(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        path = Path(folder, f"frame_{number:04d}.png")
        Image.fromarray(rng.integers(0, 255, (8, 12, 3), dtype=np.uint8)).save(path)
        yield path


def read_view(path, leaky):
    if leaky:
        image = Image.open(path)
    else:
        with Image.open(path) as source:
            image = source.copy()
    return View(path.stem, image, image.width / image.height)


class Scene:
    def __init__(self):
        self.views = []
        self.exposure = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 3))
        self.optimizer = torch.optim.Adam(self.exposure.parameters(), lr=1e-2)

    def register(self, view):
        self.views.append(view)

    def refine(self):
        reference = torch.from_numpy(np.array(self.views[0].image)).float().div(255).view(-1, 3)
        loss = F.l1_loss(self.exposure(reference**2.2), reference)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    scene = Scene()
    for path in capture(hooks.workdir, 600):
        scene.register(read_view(path, leaky))
        scene.refine()
        hooks.step()
