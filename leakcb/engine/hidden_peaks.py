"""Measures a step's peak directly, when memory grows and an earlier, higher peak keeps it from showing."""

from __future__ import annotations

from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecaster
from leakcb.model.gauges import Memory
from leakcb.probes.devices.history import History
from leakcb.probes.peak_sampler import PeakSampler
from leakcb.probes.sampler import Sampler

# Enough to meet a large batch among varying ones, and to be over before the first finding.
_STEPS = 6


class HiddenPeaks:
    """On CUDA the allocator's history gives the peak exactly. Elsewhere, or if that is taken, a thread samples it."""

    def __init__(self, sampler: Sampler, history: History) -> None:
        self._sampler = sampler
        self._history = history
        self._since = 0
        self._measuring: dict[Memory, PeakSampler | None] = {}

    @property
    def running(self) -> bool:
        return bool(self._measuring)

    def update(self, curves: Curves) -> None:
        """Call at each sample."""
        if self._measuring and curves.step >= self._since + _STEPS:
            self.finish(curves)
        elif not self._measuring and (hidden := Forecaster(curves).hidden_peaks()):
            self._since = curves.step
            self._history.need("peak", any(memory.kind == "cuda" for memory in hidden))
            for memory in hidden:
                traced = memory.kind == "cuda" and self._history.running
                reader = self._sampler.level_reader(memory)
                self._measuring[memory] = None if traced else PeakSampler(reader, curves.seconds_per_step)

    def finish(self, curves: Curves) -> None:
        for memory, sampler in self._measuring.items():
            height = sampler.stop() if sampler else self._history.height(memory.number)
            # If the user has taken the history over meanwhile, the peak stays unknown.
            if height is not None or self._history.running:
                curves.peaks[memory].measured = height or 0
        self._measuring = {}
        self._history.need("peak", False)
