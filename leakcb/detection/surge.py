"""Finds growth that would be fatal before a `Trend` has its floors: a few even rises to an all-time high."""

from __future__ import annotations

import itertools
import math
from collections import deque
from typing import NamedTuple

from leakcb.detection.growth import Growth, StepValue, rates
from leakcb.model.sizes import MIB

RISES = 4
# No rise may be less than this share of the usual one.
_EVENNESS = 1 / 3
# A smaller jump could be the noise of a heap.
_LEAST_STAIR = 8 * MIB
_STAIR_EVENNESS = 1 / 2


class Surge:
    """Growth at every reading."""

    def __init__(self) -> None:
        self._points: deque[StepValue] = deque(maxlen=RISES + 1)
        self._highest = -math.inf

    def add(self, step: int, value: float) -> None:
        if self._points:
            self._highest = max(self._highest, self._points[-1][1])
        self._points.append((step, value))

    def growth(self, rises: int = RISES) -> Growth | None:
        points = list(self._points)[-rises - 1 :]
        if len(points) <= rises or points[-1][1] <= self._highest:
            return None
        ranked = sorted(rates(points))
        middle = ranked[(len(ranked) - 1) // 2]
        if ranked[0] <= 0 or ranked[0] < _EVENNESS * middle:
            return None
        # Among fewer rises than usual, none may be far larger than the others either.
        if rises < RISES and _EVENNESS * ranked[-1] > middle:
            return None
        since, start = points[0]
        return Growth(middle, since, points[-1][1] - start)


class _Jump(NamedTuple):
    """One stair, and the level after it."""

    step: int
    level: float
    height: float


class Stairs:
    """Growth in large jumps, with rests between them."""

    def __init__(self) -> None:
        self._jumps: deque[_Jump] = deque(maxlen=RISES)
        self._step = 0
        self._level = math.inf

    def add(self, step: int, value: float) -> None:
        jumps = self._jumps
        height = value - self._level
        if jumps and value < jumps[-1].level - jumps[-1].height / 2:
            jumps.clear()  # The last jump was given back.
        elif height >= _LEAST_STAIR and (not jumps or height >= jumps[-1].height / 8):
            jumps.append(_Jump(step, value, height))
        self._step = step
        self._level = value

    def growth(self, rises: int) -> Growth | None:
        if len(self._jumps) < rises:
            return None
        jumps = list(self._jumps)[-rises:]
        gaps = [b.step - a.step for a, b in itertools.pairwise(jumps)]
        heights = [jump.height for jump in jumps]
        is_even = all(min(values) >= _STAIR_EVENNESS * max(values) for values in (gaps, heights))
        is_over = self._step - jumps[-1].step > 2 * max(gaps)
        if not is_even or is_over or min(gaps) < 2:
            return None
        stride = sum(gaps) / len(gaps)
        since = max(0, int(jumps[0].step - stride))
        return Growth(sum(heights) / rises / stride, since, sum(heights), stride)
