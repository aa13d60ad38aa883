"""Finds the stretches of speech in a long recording, one chunk at a time."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Options:
    chunk: int = 512
    context: int = 64
    threshold: float = 0.5
    channels: int = 2


class VadNet(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.frontend = nn.Sequential(
            nn.Conv1d(1, width, 32, stride=8), nn.ReLU(), nn.Conv1d(width, width, 3, stride=2), nn.ReLU()
        )
        self.cell = nn.LSTMCell(width, width)
        self.head = nn.Linear(width, 1)


class StreamingDetector:
    def __init__(self, net, options):
        self.net, self.options = net.eval(), options
        self.reset_states()

    def reset_states(self):
        self._state = None
        self._context = torch.zeros(self.options.channels, self.options.context)

    def __call__(self, chunk):
        window = torch.cat([self._context, chunk], dim=1).unsqueeze(1)
        features = self.net.frontend(window).mean(-1)
        hidden, cell = self.net.cell(features, self._state)
        self._state = (hidden, cell)
        self._context = chunk[:, -self.options.context :]
        return self.net.head(hidden).sigmoid().max().item()


def read_chunks(options, count):
    for index in range(count):
        yield torch.randn(options.channels, options.chunk) * (0.05 + (index // 90) % 2)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    options = Options()
    detector = StreamingDetector(VadNet(), options)
    if not leaky:
        torch.set_grad_enabled(False)
    speeches, start = [], None
    for index, chunk in enumerate(read_chunks(options, 1400)):
        probability = detector(chunk)
        if probability >= options.threshold and start is None:
            start = index
        elif probability < options.threshold - 0.15 and start is not None:
            speeches.append({"start": start * options.chunk, "end": index * options.chunk})
            start = None
        hooks.step("predict")
