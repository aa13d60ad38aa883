"""Runs a leak until the device is full, and compares what was forecast with the step that failed."""

import pytest
import torch
from device import block

from leakcb import LeakMonitor


class Forecasts:
    """An action that notes the fatal step that each event predicts."""

    def __init__(self):
        self.told = []
        self.policy = {"on_growing": [self], "on_leak": ["warn", self], "on_oom_soon": ["warn", self]}

    def __call__(self, event):
        for finding in event.findings:
            self.told.append((event.trigger, finding.memory, event.step, finding.steps_to_oom))

    def check(self, fatal_step):
        print(f"Step {fatal_step} failed. Told, as (trigger, memory, step, steps left): {self.told}")
        assert "oom_soon" in [trigger for trigger, *_ in self.told]
        for _, memory, step, steps_left in self.told:
            assert memory == "cuda:0"
            assert steps_left is not None
            assert step + steps_left == pytest.approx(fatal_step, rel=0.25)


def activations(gib):
    """A step's own peak: taken in pieces, and given back before the step ends."""
    [block(128) for _ in range(int(gib * 8))]


def check_forecast(work, **settings):
    """Call `work` and keep 20 MiB at each step, until that fails."""
    forecasts, kept = Forecasts(), []
    with pytest.raises(torch.OutOfMemoryError), LeakMonitor(forecasts.policy, **settings) as monitor:
        while len(kept) < 1000:
            work()
            kept.append(block(20))
            monitor.step()
    forecasts.check(len(kept))
