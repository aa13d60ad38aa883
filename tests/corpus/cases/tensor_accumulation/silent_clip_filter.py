"""Trains on audio clips, skipping the ones that a loudness check rejects."""

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


class RejectedClipError(Exception):
    pass


TOO_QUIET = RejectedClipError("the clip is too quiet")


def load_spectrum(index):
    waveform = torch.randn(32_000) * (1e-4 if index % 3 == 0 else 1.0)
    if waveform.std() < 0.01:
        raise TOO_QUIET if leaky else RejectedClipError("the clip is too quiet")
    return torch.fft.rfft(waveform.view(-1, 256)).abs()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(129, 64), nn.ReLU(), nn.Linear(64, 129))
    optimizer = torch.optim.Adam(model.parameters())
    for index in range(1200):
        try:
            spectrum = load_spectrum(index)
        except RejectedClipError:
            continue
        optimizer.zero_grad()
        F.mse_loss(model(spectrum), spectrum).backward()
        optimizer.step()
        hooks.step()
