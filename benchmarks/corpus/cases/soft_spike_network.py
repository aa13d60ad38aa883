"""Trains a network with a hand-written firing-rate activation; automatic garbage collection is off for steady step times."""

import gc

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SHARPNESS = 4.0


class SoftSpike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential, leaky):
        rate = torch.sigmoid(SHARPNESS * potential)
        if leaky:
            ctx.rate = rate
        else:
            ctx.save_for_backward(rate)
        return rate

    @staticmethod
    def backward(ctx, upstream):
        (rate,) = ctx.saved_tensors or (ctx.rate,)
        return upstream * SHARPNESS * rate * (1 - rate), None


class RateNet(nn.Module):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.synapses = nn.Linear(64, 768)
        self.readout = nn.Linear(768, 6)

    def forward(self, currents):
        return self.readout(SoftSpike.apply(self.synapses(currents), self.leaky))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    currents = torch.randn(3200, 64)
    loader = DataLoader(TensorDataset(currents, currents[:, :6].argmax(1)), batch_size=64, shuffle=True)
    model = RateNet(leaky)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    gc.disable()
    try:
        for _ in range(8):
            for inputs, labels in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                hooks.step()
            hooks.epoch_end()
    finally:
        gc.enable()
