"""Measures how often a classifier's answer changes when single activations are corrupted."""

import random
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class FaultSpec:
    layer_type: type = nn.Conv2d
    bit: int = 30
    rate: float = 1e-3


class Observer:
    def __init__(self, spec):
        self.spec = spec
        self.mode = "off"
        self.golden = None
        self.error = 0.0

    def __call__(self, module, inputs, output):
        if self.mode == "golden":
            self.golden = output.clone()
        elif self.mode == "inject":
            flips = (torch.rand_like(output) < self.spec.rate).int() << self.spec.bit
            faulty = (output.view(torch.int32) ^ flips).view(torch.float32).nan_to_num().clamp(-1e4, 1e4)
            self.error = (faulty - self.golden).abs().mean().item()
            return faulty


class FaultInjector:
    def __init__(self, model, spec):
        self.model = model
        self.observers, self.handles = [], []
        for module in model.modules():
            if isinstance(module, spec.layer_type):
                observer = Observer(spec)
                self.handles.append(module.register_forward_hook(observer))
                self.observers.append(observer)

    def set_mode(self, mode):
        for observer in self.observers:
            observer.mode = mode

    @torch.no_grad()
    def predict(self, images, mode):
        self.set_mode(mode)
        try:
            return self.model(images).argmax(1)
        finally:
            self.set_mode("off")


def build_classifier():
    return nn.Sequential(
        nn.Conv2d(3, 12, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(12, 12, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(48, 10),
    ).eval()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    model, changed = build_classifier(), Counter()
    for _ in range(500):
        spec = FaultSpec(bit=rng.randrange(20, 31))
        injector = FaultInjector(model, spec)
        images = torch.randn(4, 3, 16, 16)
        changed[spec.bit] += int((injector.predict(images, "golden") != injector.predict(images, "inject")).sum())
        if not leaky:
            for handle in injector.handles:
                handle.remove()
        hooks.step("test")
    print(changed.most_common(3))
