"""Finds growth that would be fatal before a `Trend` has its floors: a few even rises to an all-time high."""

from __future__ import annotations

import itertools
from collections import deque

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
        self._highest = float("-inf")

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
        if ranked[0] <= 0 or ranked[0] < _EVENNESS * middle or (rises < RISES and _EVENNESS * ranked[-1] > middle):
            return None
        return Growth(middle, points[0][0], points[-1][1] - points[0][1])


class Stairs:
    """Growth in large jumps, with rests between them."""

    def __init__(self) -> None:
        # The step of each jump, the level after it, and its height.
        self._jumps: deque[tuple[int, float, float]] = deque(maxlen=RISES)
        self._last: StepValue | None = None

    def add(self, step: int, value: float) -> None:
        jumps = self._jumps
        if jumps and value < jumps[-1][1] - jumps[-1][2] / 2:  # it was given back
            jumps.clear()
        elif self._last and value - self._last[1] >= max(_LEAST_STAIR, jumps[-1][2] / 8 if jumps else 0):
            jumps.append((step, value, value - self._last[1]))
        self._last = (step, value)

    def growth(self, rises: int) -> Growth | None:
        jumps = list(self._jumps)[-rises:]
        if len(jumps) < rises or self._last is None:
            return None
        gaps, heights = [b[0] - a[0] for a, b in itertools.pairwise(jumps)], [each[2] for each in jumps]
        even = all(min(values) >= _STAIR_EVENNESS * max(values) for values in (gaps, heights))
        if not even or min(gaps) < 2 or self._last[0] - jumps[-1][0] > 2 * max(gaps):
            return None
        stride = sum(gaps) / len(gaps)
        return Growth(sum(heights) / len(heights) / stride, max(0, int(jumps[0][0] - stride)), sum(heights), stride)
