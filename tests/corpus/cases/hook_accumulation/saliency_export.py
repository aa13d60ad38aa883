"""Writes a saliency map for every image of a test set."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


def build_classifier():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 10),
    ).eval()


class FeatureExtractor:
    def __init__(self, model):
        self.handles, self.feature_maps = [], {}
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                self.handles.append(module.register_forward_hook(self._capture))

    def _capture(self, module, inputs, output):
        self.feature_maps[module] = output

    def close(self):
        for handle in self.handles:
            handle.remove()


class LayerSaliency:
    def __init__(self, model):
        self.model = model
        self.extractor = FeatureExtractor(model)

    def saliency(self, image):
        score = self.model(image).max()
        maps = list(self.extractor.feature_maps.values())
        total = torch.zeros_like(image[:, :1])
        for feature, gradient in zip(maps, torch.autograd.grad(score, maps)):
            evidence = (feature.detach() * gradient).abs().sum(1, keepdim=True)
            total += F.interpolate(evidence, size=image.shape[-2:], mode="bilinear")
        return total / total.max()


def explain(model, image, leaky):
    explainer = LayerSaliency(model)
    heat = explainer.saliency(image.unsqueeze(0))
    if not leaky:
        explainer.extractor.close()
    return heat.mul(255).byte()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = build_classifier()
    with Path(hooks.workdir, "maps.bin").open("wb") as archive:
        for _ in range(700):
            archive.write(explain(model, torch.rand(3, 32, 32), leaky).numpy().tobytes())
            hooks.step("predict")
