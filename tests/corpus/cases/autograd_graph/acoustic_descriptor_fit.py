"""Fits loudness descriptors from spectra, then scores the model on a large held-out stream."""

import torch
import torch.nn.functional as F
from torch import nn


class MeanAbsolutePercentageError:
    def __init__(self, epsilon=1e-6):
        self.epsilon = epsilon
        self.sum_abs_per_error, self.total = torch.tensor(0.0), 0

    def __call__(self, prediction, target):
        error = (prediction - target).abs() / target.abs().clamp(min=self.epsilon)
        self.sum_abs_per_error += error.sum()
        self.total += target.numel()

    def compute(self):
        return self.sum_abs_per_error / self.total


def recordings(count, batch_size=32):
    for _ in range(count):
        spectra = torch.rand(batch_size, 128)
        yield spectra, 1 + spectra.view(batch_size, 8, 16).mean(-1)


class Report:
    def __init__(self, **metrics):
        self.metrics = metrics

    def add(self, prediction, target):
        for metric in self.metrics.values():
            metric(prediction, target)

    def summary(self):
        return {name: metric.compute().item() for name, metric in self.metrics.items()}


class Experiment:
    def __init__(self, hooks, leaky):
        self.hooks, self.leaky = hooks, leaky
        self.model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 8))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.report = Report(mape=MeanAbsolutePercentageError())

    def fit(self, batches):
        self.model.train()
        for spectra, target in batches:
            self.optimizer.zero_grad()
            F.smooth_l1_loss(self.model(spectra), target).backward()
            self.optimizer.step()
            self.hooks.step("train")

    def validate(self, batches):
        self.model.eval()
        for spectra, target in batches:
            prediction = self.model(spectra)
            if not self.leaky:
                prediction = prediction.detach()
            self.report.add(prediction, target)
            self.hooks.step("val")
        return self.report.summary()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    experiment = Experiment(hooks, leaky)
    experiment.fit(recordings(200))
    print(experiment.validate(recordings(800)))
