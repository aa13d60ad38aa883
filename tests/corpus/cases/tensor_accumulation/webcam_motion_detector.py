"""Scores a camera stream for motion, from clips of four frames that a generator slides over it."""

import torch
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


def camera(frames):
    for _ in range(frames):
        yield torch.rand(3, 96, 96)


def clips(stream, length):
    earlier = []
    for frame in stream:
        earlier.append(frame)
        if not leaky:
            earlier = earlier[-length:]
        if len(earlier) >= length:
            yield torch.cat(earlier[-length:])


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    detector = nn.Sequential(nn.Conv2d(12, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 1))
    alarms = 0
    with torch.inference_mode():
        for clip in clips(camera(1400), 4):
            alarms += int(detector(clip[None]) > 0)
            hooks.step("predict")
    print("alarms", alarms)
