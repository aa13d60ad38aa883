"""Scores the components of a small vision model by attribution patching over a test set."""

from functools import partial

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class HookPoint(nn.Identity):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.handles = {"fwd": [], "bwd": []}

    def add_hook(self, fn, direction):
        if direction == "fwd":
            self.handles["fwd"].append(self.register_forward_hook(lambda module, args, output: fn(output)))
        else:
            handle = self.register_full_backward_hook(lambda module, grad_input, grad_output: fn(grad_output[0]))
            self.handles["bwd"].append(handle)

    def drop(self, direction):
        while self.handles[direction]:
            self.handles[direction].pop().remove()

    def remove_hooks(self, direction="both"):
        if direction in ("fwd", "both"):
            self.drop("fwd")
        elif direction in ("bwd", "both"):
            self.drop("bwd")
        if not self.leaky:
            self.drop("bwd")


class CircuitScorer(L.LightningModule):
    def __init__(self, leaky, width=256):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(48, width), nn.GELU(), HookPoint(leaky), nn.Linear(width, 10))
        self.points = {name: m for name, m in self.net.named_children() if isinstance(m, HookPoint)}
        self.scores = dict.fromkeys(self.points, 0.0)

    def accumulate(self, name, difference, gradient):
        self.scores[name] += torch.dot(difference[0, 0], gradient[0, 0]).item()

    def activations(self, patches):
        cache = {}
        for name, point in self.points.items():
            point.add_hook(partial(cache.__setitem__, name), "fwd")
        self.net(patches)
        self.reset_hooks()
        return cache

    def reset_hooks(self):
        for point in self.points.values():
            point.remove_hooks()

    def test_step(self, batch, batch_idx):
        (patches,) = batch
        clean, corrupted = self.activations(patches), self.activations(patches.flip(1))
        for name, point in self.points.items():
            difference = corrupted[name] - clean[name]
            point.add_hook(partial(self.accumulate, name, difference), "bwd")
        with torch.enable_grad():
            self.net(patches).mean(1).amax(-1).sum().backward()
        self.reset_hooks()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(600, 64, 48)), batch_size=2)
    trainer = L.Trainer(
        inference_mode=False,
        callbacks=hooks.lightning(),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=hooks.workdir,
    )
    trainer.test(CircuitScorer(leaky), loader, verbose=False)
