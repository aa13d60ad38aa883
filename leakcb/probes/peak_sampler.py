"""Finds a step's peak by reading a memory over and over from another thread, for a few steps."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from leakcb.support import threads

_READINGS_PER_STEP = 200
_LONGEST_SLEEP_SECONDS = 0.002
# It ends by itself if no further step comes to stop it.
_LONGEST_SECONDS = 120.0


class PeakSampler:
    """It can miss a peak that is briefer than its readings are apart, so its answer is never too high."""

    def __init__(self, read_level: Callable[[], float], seconds_per_step: float) -> None:
        self._read_level = read_level
        self._sleep = min(_LONGEST_SLEEP_SECONDS, seconds_per_step / _READINGS_PER_STEP)
        self._highest = 0.0
        self._deadline = time.monotonic() + _LONGEST_SECONDS
        with contextlib.suppress(RuntimeError):  # there is no room for a thread
            threads.start(self._run)

    def stop(self) -> float:
        """Return how far the highest reading lies above the present level."""
        self._deadline = 0.0
        return max(0.0, self._highest - self._read_level())

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # the sampler tells of a probe that fails
            while time.monotonic() < self._deadline:
                self._highest = max(self._highest, self._read_level())
                time.sleep(self._sleep)
