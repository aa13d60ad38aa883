"""Trains a readmission classifier with per-sample clipping and noise, and scores a held-out set every epoch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class GradSampler(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.activations = []
                layer.register_forward_hook(self.capture_input)
                layer.register_full_backward_hook(self.capture_backprop)

    @staticmethod
    def capture_input(layer, inputs, output):
        if layer.training:
            layer.activations.append(inputs[0].detach())

    @staticmethod
    def capture_backprop(layer, grad_input, grad_output):
        layer.weight.grad_sample = torch.einsum("no,ni->noi", grad_output[0], layer.activations.pop())

    def forward(self, features):
        return self.module(features)


class Experiment:
    def __init__(self, hooks, leaky, clip=1.0, noise=0.5):
        self.hooks, self.leaky = hooks, leaky
        self.clip, self.noise = clip, noise
        layers = [nn.LayerNorm(256), nn.Linear(256, 48, bias=False), nn.ReLU(), nn.Linear(48, 2, bias=False)]
        self.model = GradSampler(nn.Sequential(*layers))
        self.weights = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        self.optimizer = torch.optim.SGD(self.weights, lr=0.01)

    def train_epoch(self, loader):
        self.model.train()
        for features, labels in loader:
            self.model.zero_grad()
            F.cross_entropy(self.model(features), labels, reduction="sum").backward()
            norms = torch.stack([w.grad_sample.flatten(1).norm(dim=1) for w in self.weights]).norm(dim=0)
            factor = (self.clip / (norms + 1e-6)).clamp(max=1.0)
            for weight in self.weights:
                total = torch.einsum("n,noi->oi", factor, weight.grad_sample)
                weight.grad = (total + self.noise * torch.randn_like(total)) / len(labels)
            self.optimizer.step()
            self.hooks.step("train")

    @torch.no_grad()
    def accuracy(self, loader):
        if not self.leaky:
            self.model.eval()
        correct = 0
        for features, labels in loader:
            correct += (self.model(features).argmax(1) == labels).sum().item()
            self.hooks.step("val")
        return correct / len(loader.dataset)


def patients(count):
    features = torch.randn(count, 256)
    return TensorDataset(features, (features[:, 0] > 0).long())


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    train, held_out = DataLoader(patients(640), 16, shuffle=True), DataLoader(patients(2560), 128)
    experiment = Experiment(hooks, leaky)
    for epoch in range(16):
        experiment.train_epoch(train)
        print(f"epoch {epoch}: accuracy {experiment.accuracy(held_out):.3f}")
        hooks.epoch_end()
