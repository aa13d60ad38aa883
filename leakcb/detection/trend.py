"""Finds growth in one gauge, online and in bounded memory.

Readings are folded into floors (minima) over blocks of 1, 2, 4, ... readings. Growth is eight floors of one block
size that rise evenly to a new high. Noise, level shifts and sawteeth have no such floors. A buffer that is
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
        """A floor that waits for the next one, with which it makes a block of twice the size."""
        self.growth: Growth | None = None


class Trend:
    """`least` is the smallest rise that counts, in the gauge's unit. A `smooth` gauge has no noise to fold away."""

    def __init__(self, least: float, *, smooth: bool = False) -> None:
        self._least = least
        self._smooth = smooth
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
            if level.pending[1] < point[1]:
                point = level.pending
            level.pending = None
        if changed:
            self._combine()

    @property
    def growth(self) -> Growth | None:
        return None if self.stalled else self._growth

    @property
    def stalled(self) -> bool:
        """Whether no new high has been reached for much longer than this growth ever paused."""
        return self.last[0] - self._record[0] > 2 * self._longest_pause

    def has_levelled_off(self, steps: float) -> bool:
        """Whether it grew, and has now reached no new high for at least this many steps."""
        return self._longest_pause > 0 and self.stalled and self.last[0] - self._record[0] >= steps

    def _note_record(self, step: int, floor: float) -> None:
        if floor > self._record[1] + self._least / 16:
            if self._growth:
                self._longest_pause = max(self._longest_pause, step - self._record[0])
            self._record = (step, floor)

    def _judge(self, level: _BlockFloors) -> Growth | None:
        floors = level.floors
        (first_step, first), (last_step, last) = floors[0], floors[-1]
        size = last - first
        if len(floors) < FLOORS or size < self._least:
            return None
        slopes = rates(floors)
        span = max(1, last_step - first_step)
        ranked = sorted(slopes)
        # The lowest slope is left out, so that one pause or slight dip does not hide the growth.
        low = ranked[1]
        is_even = low * span >= self._least and slopes[-1] >= low / 2 and ranked[0] >= -low / 2
        is_new_high = last >= level.before + max(self._least, 3 * low * span / (FLOORS - 1))
        if not (is_even and is_new_high):
            return None
        if faster := speed_up(floors):
            return Growth(slopes[-1], first_step, size, speed_up=faster)
        # The median is not moved by one jump, such as warm-up, and the mean is right for stairs.
        median = ranked[len(ranked) // 2]
        return Growth(min(size / span, 1.5 * median), first_step, size)

    def _combine(self) -> None:
        """Make one growth of those that the block sizes show."""
        found = [(level.growth, level.floors) for level in self._levels if level.growth]
        if not found:
            self._growth = self._origin = None
            return
        finest, fine_floors = found[0]
        widest, wide_floors = found[-1]
        # The widest view is the steadiest, unless something much faster has just begun.
        rate = finest.rate if finest.rate > 4 * widest.rate else widest.rate
        last_step, last = fine_floors[-1]
        if self._origin is None:
            steps_per_floor = (last_step - fine_floors[0][0]) // (FLOORS - 1) + 1
            self._longest_pause = 2 * steps_per_floor
        if self._origin is None or widest.since < self._origin[0]:
            self._origin = wide_floors[0]
        since, start = self._origin
        self._growth = Growth(rate, since, last - start, speed_up=widest.speed_up)
