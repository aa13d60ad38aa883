"""Models at their real sizes, with random weights and batches. Each returns a mapping with `loss` and `logits`."""

import torch
import torch.nn.functional as F
from torch import nn


def gpt2(**settings):
    """GPT-2 with 124 million parameters."""
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False, **settings))
    model.loss_type = "ForCausalLM"
    return model


def tokens(rows=2, length=256):
    ids = torch.randint(50257, (rows, length))
    return {"input_ids": ids, "labels": ids}


def images(rows=4, side=224):
    return {"pixels": torch.rand(3, side, side).expand(rows, -1, -1, -1), "labels": torch.randint(1000, (rows,))}


def to_device(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    """ResNet-18."""

    def __init__(self):
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = nn.Sequential(convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
        self.head = nn.Linear(512, 1000)

    def forward(self, pixels, labels):
        features = self.blocks(self.stem(pixels))
        logits = self.head(features.mean((2, 3)))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits, "features": features}


def resnet():
    with torch.device("cuda"):
        return ResNet()


MODELS = {"gpt2": (gpt2, tokens), "resnet": (resnet, images)}
