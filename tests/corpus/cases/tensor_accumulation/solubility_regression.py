"""Trains a solubility regressor on fingerprints and tests the weights of the best epoch."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class BaseExperiment:
    def __init__(self, net, loader, *, epochs, folder):
        self.net, self.loader, self.epochs, self.folder = net, loader, epochs, Path(folder)
        self.optimizer = torch.optim.SGD(net.parameters(), lr=1e-2)
        self.losses = {}

    def train(self, hooks):
        for epoch in range(self.epochs):
            for fingerprints, solubility in self.loader:
                loss = F.mse_loss(self.net(fingerprints), solubility)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                hooks.step()
            self.losses[epoch] = loss.item()
            self.record(epoch)
            hooks.epoch_end()


class TrainAndTest(BaseExperiment):
    def __init__(self, *args, leaky, **kwargs):
        super().__init__(*args, **kwargs)
        self.leaky = leaky
        self.states = {}

    def record(self, epoch):
        if self.leaky:
            self.states[epoch] = copy.deepcopy(self.net.state_dict())
        else:
            torch.save(self.net.state_dict(), self.folder / f"{epoch}.pt")

    @torch.no_grad()
    def test(self, fingerprints, solubility):
        best = min(self.losses, key=self.losses.get)
        self.net.load_state_dict(self.states[best] if self.leaky else torch.load(self.folder / f"{best}.pt"))
        return F.l1_loss(self.net(fingerprints), solubility).item()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    fingerprints = (torch.rand(200, 1024) < 0.05).float()
    solubility = fingerprints[:, :64].sum(1, keepdim=True)
    loader = DataLoader(TensorDataset(fingerprints[:160], solubility[:160]), batch_size=16, shuffle=True)
    net = nn.Sequential(nn.Linear(1024, 192), nn.Tanh(), nn.Linear(192, 1))
    experiment = TrainAndTest(net, loader, epochs=70, folder=hooks.workdir, leaky=leaky)
    experiment.train(hooks)
    print(experiment.test(fingerprints[160:], solubility[160:]))
