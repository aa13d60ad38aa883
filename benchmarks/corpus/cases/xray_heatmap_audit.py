"""Computes a class-activation heat map for each batch of scans and measures how much of it lies at the border."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ScanNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
        self.head = nn.Linear(8, 2)

    def forward(self, scans):
        return self.head(self.body(scans).mean((2, 3)))


class HeatmapProbe:
    def __init__(self, model):
        self.model = model
        self.activation = None
        self.handle = model.body.register_forward_hook(self._capture)

    def _capture(self, module, args, output):
        self.activation = output.detach().clone()

    def heatmap(self, scans):
        weights = self.model.head.weight[self.model(scans).argmax(1)]
        return torch.einsum("bc,bchw->bhw", weights, self.activation).relu()


def border_share(model, scans, leaky):
    probe = HeatmapProbe(model)
    heat = probe.heatmap(scans)
    if not leaky:
        probe.handle.remove()
    return 1 - float(heat[:, 2:-2, 2:-2].sum() / (heat.sum() + 1e-6))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = ScanNet().eval()
    total = 0.0
    with torch.no_grad():
        for (scans,) in DataLoader(TensorDataset(torch.rand(1280, 1, 32, 32)), batch_size=4):
            total += border_share(model, scans, leaky)
            hooks.step("test")
