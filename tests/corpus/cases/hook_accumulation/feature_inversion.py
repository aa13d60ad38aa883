"""Recovers stimuli from decoded features by random search through a fixed encoder."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class SearchConfig:
    layers: tuple = ("1", "3")
    stimuli: int = 40
    iterations: int = 12
    sigma: float = 0.1


class LayerTap:
    def __init__(self):
        self.outputs = []

    def __call__(self, module, args, output):
        self.outputs.append(output.detach().clone())


class FeatureExtractor:
    def __init__(self, encoder, layers):
        self.encoder = encoder
        self.tap = LayerTap()
        self.handles = [encoder.get_submodule(name).register_forward_hook(self.tap) for name in layers]

    @torch.no_grad()
    def __call__(self, image):
        self.tap.outputs.clear()
        self.encoder(image)
        return torch.cat([output.flatten() for output in self.tap.outputs])

    def close(self):
        for handle in self.handles:
            handle.remove()


def reconstruct(encoder, stimulus, config, hooks, leaky):
    extractor = FeatureExtractor(encoder, config.layers)
    target = extractor(stimulus)
    image, best = torch.zeros_like(stimulus), float("inf")
    for _ in range(config.iterations):
        candidate = image + config.sigma * torch.randn_like(image)
        error = F.mse_loss(extractor(candidate), target).item()
        if error < best:
            image, best = candidate, error
        hooks.step("predict")
    if not leaky:
        extractor.close()
    return image


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = SearchConfig()
    encoder = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 8, 3, 2, 1), nn.ReLU()).eval()
    for number in range(config.stimuli):
        image = reconstruct(encoder, torch.rand(1, 3, 16, 16), config, hooks, leaky)
        torch.save(image, Path(hooks.workdir, f"recon_{number}.pt"))
