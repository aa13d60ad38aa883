"""Finds growth in one gauge, online and in bounded memory.

Readings are folded into floors (minima) over blocks of 1, 2, 4, ... readings. Growth is eight floors of one block
size that rise evenly onto new ground. Noise, level shifts and sawteeth have no such floors. A buffer that is
filling has, so growth starts an inspection of the holders and is never a message by itself.
"""

from __future__ import annotations

import itertools
from collections import deque

from leakcb.detection.growth import Growth, StepValue, rates, speed_up

FLOORS = 8


class _BlockFloors:
    """The last floors of one block size, and the highest floor before them."""

    __slots__ = ("before", "floors", "growth", "pending")

    def __init__(self) -> None:
        self.floors: deque[StepValue] = deque(maxlen=FLOORS)
        self.before = float("-inf")
        self.pending: StepValue | None = None
        self.growth: Growth | None = None


class Trend:
    """`least` is the smallest rise that counts, in the gauge's unit. A `smooth` gauge has no noise to fold away."""

    def __init__(self, least: float, *, smooth: bool = False) -> None:
        self._least, self._smooth = least, smooth
        self._levels: list[_BlockFloors] = []
        self._origin: StepValue | None = None
        self._record: StepValue = (0, float("-inf"))
        self._longest_pause = 0
        self._previous = float("-inf")
        self._growth: Growth | None = None
        self.last: StepValue = (0, 0.0)

    def add(self, step: int, value: float) -> None:
        self.last = point = (step, value)
        self._note_record(step, min(value, self._previous))
        self._previous = value
        changed = False
        for depth in itertools.count():
            if depth == len(self._levels):
                self._levels.append(_BlockFloors())
            level = self._levels[depth]
            if len(level.floors) == FLOORS:
                level.before = max(level.before, level.floors[0][1])
            level.floors.append(point)
            had = level.growth
            level.growth = self._judge(level) if depth or self._smooth else None
            changed |= had is not level.growth
            if level.pending is None:
                level.pending = point
                break
            point, level.pending = (level.pending if level.pending[1] < point[1] else point), None
        if changed:
            self._combine()

    @property
    def growth(self) -> Growth | None:
        return None if self.stalled else self._growth

    @property
    def stalled(self) -> bool:
        """Whether new ground has not been reached for much longer than this growth ever paused."""
        return self.last[0] - self._record[0] > 2 * self._longest_pause

    def has_levelled_off(self, steps: float) -> bool:
        """Whether it grew, and has now reached no new ground for at least this many steps."""
        return self._longest_pause > 0 and self.stalled and self.last[0] - self._record[0] >= steps

    def _note_record(self, step: int, floor: float) -> None:
        if floor > self._record[1] + self._least / 16:
            if self._growth:
                self._longest_pause = max(self._longest_pause, step - self._record[0])
            self._record = (step, floor)

    def _judge(self, level: _BlockFloors) -> Growth | None:
        floors = level.floors
        if len(floors) < FLOORS or floors[-1][1] - floors[0][1] < self._least:
            return None
        slopes = rates(floors)
        span = max(1, floors[-1][0] - floors[0][0])
        ranked = sorted(slopes)
        low = ranked[1]
        even = low * span >= self._least and slopes[-1] >= low / 2 and ranked[0] >= -low / 2
        if not even or floors[-1][1] < level.before + max(self._least, 3 * low * span / (FLOORS - 1)):
            return None
        size = floors[-1][1] - floors[0][1]
        # The median shrugs off one jump, such as warm-up; the mean is right for stairs.
        rate, faster = min(size / span, 1.5 * ranked[len(ranked) // 2]), speed_up(floors)
        return Growth(slopes[-1] if faster else rate, floors[0][0], size, speed_up=faster)

    def _combine(self) -> None:
        found = [(level.growth, level.floors) for level in self._levels if level.growth]
        if not found:
            self._growth, self._origin = None, None
            return
        widest, finest = found[-1][0], found[0][0]
        # The widest view is the steadiest, unless something much faster has just begun.
        best = finest if finest.rate > 4 * widest.rate else widest
        floors = found[0][1]
        if self._origin is None:
            self._longest_pause = 2 * ((floors[-1][0] - floors[0][0]) // (FLOORS - 1) + 1)
        if self._origin is None or widest.since < self._origin[0]:
            self._origin = found[-1][1][0]
        self._growth = Growth(best.rate, self._origin[0], floors[-1][1] - self._origin[1], speed_up=widest.speed_up)
