"""Judges the size of one holder from a few exact readings taken far apart."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from leakcb.model.gauges import Gauge
from leakcb.model.position import Position

# A series is thinned to this many points, apart from the latest few.
_MAX_POINTS, _LATEST_POINTS = 24, 8
# A holder that has lost this share of its size has been cleared. A smaller dip, as of a queue's backlog, is none.
_CLEARED_SHARE, _DIP_SHARE = 0.3, 0.05
# With less than this share of its growth in the second half, it has all but levelled off.
_LEAST_LATE_SHARE = 0.3


@dataclass(frozen=True)
class Point:
    """A holder's size at one inspection."""

    at: Position
    size: float
    count: float = 1
    """How many objects share the holder's path."""
    identity: int = 0
    tally: Mapping[Any, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Rise:
    """Steady growth from one point to another."""

    first: Point
    last: Point
    """The reading that showed the latest increase."""
    rises: int
    epochs: int
    """The boundaries that had growth both before and after them, for certain."""
    late_share: float
    """The share of the growth that came in the second half: 0.5 if steady, less if levelling off."""
    replaced: bool
    """Whether the holder was a new object at some point, as with `x = cat([x, y])`."""
    passes: int = 0
    """If it grows only outside training: the ends of validation that had growth both before and after them."""

    @property
    def steps(self) -> int:
        return max(1, self.last.at.step - self.first.at.step)

    @property
    def trains(self) -> bool:
        return self.last.at.train_step > self.first.at.train_step

    @property
    def size(self) -> float:
        return self.last.size - self.first.size

    @property
    def rate(self) -> float:
        return self.size / self.steps

    def gauge_change(self, gauge: Gauge) -> float:
        return self.last.at.change_since(self.first.at, gauge)

    def change(self, key: Any) -> float:
        return self.last.tally.get(key, 0) - self.first.tally.get(key, 0)


class Series:
    """The readings since the size last fell, and those at epoch boundaries since these last fell."""

    __slots__ = ("_floors_never_fell", "cycle", "floors", "points", "tolerance")

    def __init__(self, tolerance: float = 0.0) -> None:
        self.points: list[Point] = []
        self.floors: list[Point] = []
        self.cycle = 0
        """The most steps that passed before a clearing; 0 if none was seen."""
        self.tolerance = tolerance
        self._floors_never_fell = True

    def add(self, point: Point) -> None:
        if self.points and point.size < (1 - _CLEARED_SHARE) * self.points[-1].size:
            self.cycle = max(self.cycle, point.at.step - self.points[0].at.step)
        self._extend(self.points, point)
        if point.at.boundary:
            self._floors_never_fell &= not self.floors or point.size >= self.floors[-1].size
            self._extend(self.floors, point)

    def add_reading(self, at: Position, value: float) -> None:
        """For a gauge, whose zero means nothing, so that no fall is taken for a clearing."""
        self.add(Point(at, value + (1 << 44)))

    def rise(self, least_rises: int = 3) -> Rise | None:
        """Steady growth that is still going on, if there is any."""
        rise = steady_rise(self.points, least_rises)
        # Within a few of its usual cycles, a holder that has been seen to clear is only refilling.
        if rise and rise.steps > 3 * self.cycle:
            return rise
        floors = self.floors
        if len(floors) < 2:
            return None
        latest = self.points[-1]
        epochs_since = latest.at.epoch - floors[-1].at.epoch
        if epochs_since > floors[-1].at.epoch - floors[0].at.epoch:
            return None
        rise = steady_rise(floors, least_rises)
        if rise is None or latest.size < rise.last.size:
            return None
        # Clearing every few epochs also gives rising floors, but never above those of an earlier cycle for long.
        has_outgrown_cycle = rise.steps > 3 * self.cycle or (rise.rises > 2 and self._floors_never_fell)
        return rise if has_outgrown_cycle else None

    def _extend(self, points: list[Point], point: Point) -> None:
        if points:
            last = points[-1]
            fell = point.size < last.size - max(self.tolerance, _DIP_SHARE * (last.size - points[0].size))
            # More objects on the path are their container's growth, which has a series of its own.
            if fell or abs(point.count - points[0].count) > 0.1 * points[0].count:
                points.clear()
            elif len(points) > 1 and point.size == last.size == points[-2].size:
                points.pop()
        points.append(point)
        if len(points) > _MAX_POINTS:
            older = range(1, len(points) - _LATEST_POINTS)
            most_crowded = min(older, key=lambda i: points[i + 1].at.step - points[i - 1].at.step)
            del points[most_crowded]


def steady_rise(points: Sequence[Point], least_rises: int = 3) -> Rise | None:
    if len(points) <= least_rises:
        return None
    # A pause in training, for a long validation or a final test, is no pause in a training step's leak.
    trains = points[-1].at.train_step > points[0].at.train_step
    steps = [point.at.train_step if trains else point.at.step for point in points]
    # These are the indices of the points that are higher than the one before.
    ups = [i for i in range(1, len(points)) if points[i].size > points[i - 1].size]
    if len(ups) < least_rises:
        return None
    end = ups[-1]

    def rate(start: int, stop: int) -> float:
        return (points[stop].size - points[start].size) / max(1, steps[stop] - steps[start])

    # A bump long before the growth began is no part of it.
    while len(ups) > least_rises and rate(ups[0] - 1, ups[1] - 1) < rate(ups[0] - 1, end) / 4:
        del ups[0]
    start = ups[0] - 1
    size = points[end].size - points[start].size
    gaps = [steps[b] - steps[a] for a, b in itertools.pairwise([start, *ups])]
    pauses = [steps[b] - steps[a] for a, b in itertools.pairwise(ups) if b > a + 1]
    has_stopped = steps[-1] - steps[end] > 1.5 * max([min(gaps), *pauses])
    if size <= 0 or has_stopped:
        return None
    halfway = _size_at((steps[start] + steps[end]) / 2, steps, points)
    late_share = (points[end].size - halfway) / size
    if late_share < _LEAST_LATE_SHARE:
        return None
    began = points[ups[0]].at
    return Rise(
        first=points[start],
        last=points[end],
        rises=len(ups),
        epochs=max(0, points[end - 1].at.epoch - (began.epoch - began.boundary)),
        late_share=late_share,
        replaced=len({point.identity for point in points[start:]}) > 1,
        passes=_passes(points[start : end + 1]) if trains else 0,
    )


def _passes(points: Sequence[Point]) -> int:
    """The ends of validation among the points, if they show that the growth is outside training; otherwise 0."""
    is_outside_training = False
    for a, b in itertools.pairwise(points):
        trained = b.at.train_step - a.at.train_step
        others = b.at.step - a.at.step - trained
        grew = b.size > a.size
        only_trained = trained > 0 and others <= 0
        if only_trained and grew:
            return 0
        is_outside_training |= only_trained or (grew and others > 0 and trained <= 0)
    return max(0, points[-2].at.passes - points[1].at.passes) if is_outside_training else 0


def _size_at(step: float, steps: Sequence[int], points: Sequence[Point]) -> float:
    after = bisect.bisect_left(steps, step, lo=1)
    share = (step - steps[after - 1]) / max(1, steps[after] - steps[after - 1])
    return points[after - 1].size + share * (points[after].size - points[after - 1].size)
