"""How a gauge grows, and how long that takes to use up some room."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

StepValue = tuple[int, float]
"""A step and a reading."""

# Growth speeds up if its rate gains this much from each third of the readings to the next, and no rate falls back.
_LEAST_GAIN, _TOLERATED_FALL = 1.08, 0.98
# The highest power is exponential growth, for any length of run.
_LOWEST_POWER, _HIGHEST_POWER = 0.5, 200.0
# Items of random size can fake a small gain in a few points, so those need more and are trusted less far.
_LEAST_GAIN_OF_FEW, _HIGHEST_POWER_OF_FEW = 1.15, 3.0


@dataclass(frozen=True)
class SpeedUp:
    """A rate that is `rate` at step `at`, and proportional to a power of the steps since `origin`."""

    rate: float
    at: float
    origin: float
    power: float

    def steps_to_use(self, room: float, now: int) -> float:
        age = self.at - self.origin
        exponent = self.power + 1
        # The sum is taken in logarithms, since the power can be large.
        used = exponent * math.log((now - self.origin) / age)
        more = math.log(max(1.0, room) * exponent / (self.rate * age))
        total = max(used, more) + math.log1p(math.exp(-abs(used - more)))
        return self.origin + age * math.exp(total / exponent) - now


@dataclass(frozen=True)
class Growth:
    """`rate` is per step, and `size` is the rise since the step `since`."""

    rate: float
    since: int
    size: float
    stride: float = 1
    """The steps from one rise to the next."""
    speed_up: SpeedUp | None = None


def rates(points: Sequence[StepValue]) -> list[float]:
    """Per step, between neighbours, because the gaps between readings vary."""
    return [(b[1] - a[1]) / max(1, b[0] - a[0]) for a, b in itertools.pairwise(points)]


def speed_up(points: Sequence[StepValue]) -> SpeedUp | None:
    """Fit a power law to the last four to seven points, if their rate rises throughout."""
    points = list(points)[-7:]
    if len(points) < 4 or not all(0 < _TOLERATED_FALL * a <= b for a, b in itertools.pairwise(rates(points))):
        return None
    thirds, middles = _thirds(points)
    few = len(points) < 7
    least_gain = _LEAST_GAIN_OF_FEW if few else _LEAST_GAIN
    if any(b < least_gain * a for a, b in itertools.pairwise(thirds)):
        return None
    power = _power(thirds, middles, _HIGHEST_POWER_OF_FEW if few else _HIGHEST_POWER)
    if not few:
        # One jump in the latest reading would pass for exponential growth, so the earlier ones must agree.
        before, their_middles = _thirds(points[:-1])
        rising = before[0] < before[1] < before[2]
        power = _power(before, their_middles, power) if rising else _LOWEST_POWER
    _, late_folding = _e_foldings(thirds, middles)
    origin = (middles[1] + middles[2]) / 2 - power * late_folding
    return SpeedUp(rate=thirds[2], at=middles[2], origin=min(origin, middles[1] - 1), power=power)


def _thirds(points: Sequence[StepValue]) -> tuple[list[float], list[float]]:
    """The rate in each third of the points, and the step in its middle."""
    ends = [points[round(third * (len(points) - 1) / 3)] for third in range(4)]
    return rates(ends), [(a[0] + b[0]) / 2 for a, b in itertools.pairwise(ends)]


def _e_foldings(thirds: list[float], middles: list[float]) -> list[float]:
    """The steps in which the rate grows by a factor of e, early and late. They are the age divided by the power."""
    return [(middles[i + 1] - middles[i]) / math.log(thirds[i + 1] / thirds[i]) for i in (0, 1)]


def _power(thirds: list[float], middles: list[float], highest: float) -> float:
    early, late = _e_foldings(thirds, middles)
    apart = (middles[2] - middles[0]) / 2
    return max(_LOWEST_POWER, apart / max(late - early, apart / highest))
