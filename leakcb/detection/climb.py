"""The rises of one level to new heights, and which of them recur."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A pace rests on this many rises at most, each of which has at least this share of its size.
RISES, _ALIKE = 5, 0.4
# Two rises alone must be this much alike, since a healthy run makes a few unrelated jumps.
_ALIKE_IF_TWO = 0.8
# Growth is over once it has rested for this many of its longest gaps.
_MISSED_GAPS = 2
# A rise that comes this many times later than any before it does not continue them.
_LATE = 4
# A rise that is more than this many times the one before is a jump, and no speed-up.
_FASTEST = 3.5
# So many of the largest rises may be one-offs, such as the optimizer's state and a copy of the weights.
_ONE_OFFS = 3
_MOST_KEPT = 48


@dataclass
class _Gain:
    """One gain in height. It took at most `steps`, and is forgotten once enough later ones have `outdone` it."""

    step: int
    size: float
    steps: int
    outdone: int = 0


class Pace(NamedTuple):
    """Rises of one size that have recurred. They are `steady` if there is more to them than coincidence."""

    size: float
    next_size: float
    """Larger than `size` if the growth speeds up."""
    gap: int
    """The fewest steps between two of them."""
    rate: float
    since: int
    last: int
    rises: int
    steady: bool

    def gain(self, now: int, steps: float) -> float:
        """What that many more steps will add."""
        waited = now - self.last + steps
        if steps <= 0 or waited < self.gap:
            return 0.0
        # A rise that is overdue is no larger for it. It may be none at all, but several small ones that were read late.
        owed = min(self.next_size, self.rate * (now - self.last))
        return max(self.next_size, owed + self.rate * steps)


class Climb:
    """Rises under `least` are added up until they reach it."""

    def __init__(self, level: float, least: float) -> None:
        self.top = self._start = level
        self._least = least
        self._rises: list[_Gain] = []
        self._largest: list[float] = []

    @property
    def gradual(self) -> float:
        """The height gained, without the jumps that may be one-offs."""
        return self.top - self._start - sum(self._largest)

    @property
    def reach(self) -> float:
        """No next rise is foreseen to be larger than this."""
        return _FASTEST * max((rise.size for rise in self._rises), default=0.0)

    def add(self, step: int, level: float, steps: int) -> float:
        """Return by how much the level has risen. `steps` have passed since the reading before."""
        size = level - self.top
        if size < self._least:
            return 0.0
        for rise in self._rises:
            rise.outdone += rise.size <= size
        kept = [rise for rise in self._rises if rise.outdone < RISES]
        self._rises = [*kept[-_MOST_KEPT:], _Gain(step, size, steps)]
        self._largest = sorted([*self._largest, size])[-_ONE_OFFS:]
        self.top = level
        return size

    def was_given_back(self, level: float) -> bool:
        last = self._rises[-1].size if self._rises else 0.0
        return self.top - level > max(self._least, last / 2)

    def paces(self, now: int) -> Iterator[Pace]:
        """One for each size of rise that is still recurring, so that stairs are seen beside a creep."""
        if not self._rises:
            return
        lasted = self._rises[-1].step - self._rises[0].step
        if now - self._rises[-1].step > _MISSED_GAPS * lasted:
            return
        for size in {rise.size for rise in self._rises}:
            alike = [rise for rise in self._rises if rise.size >= _ALIKE * size]
            if pace := _pace(size, alike[-RISES:], now):
                yield pace


def _pace(size: float, rises: Sequence[_Gain], now: int) -> Pace | None:
    sizes = [rise.size for rise in rises]
    gaps = [max(1, b.step - a.step) for a, b in itertools.pairwise(rises)]
    if not gaps or size not in sizes or now - rises[-1].step > _MISSED_GAPS * max(gaps):
        return None
    # Among rises that come at every step, one that was read late is several of them.
    if gaps[-1] == 1 and all(rise.steps > 1 for rise in rises if rise.size == size):
        return None
    if len(sizes) == 2 and min(sizes) < _ALIKE_IF_TWO * max(sizes):
        return None
    return Pace(
        size=size,
        next_size=max(size, _sped_up(sizes)),
        gap=min(gaps),
        rate=sum(min(size, each) for each in sizes[1:]) / sum(gaps),
        since=max(0, rises[0].step - gaps[0]),
        last=rises[-1].step,
        rises=len(rises),
        steady=_is_steady(gaps),
    )


def _is_steady(gaps: Sequence[int]) -> bool:
    """Three rises at even gaps, or more than three."""
    if len(gaps) == 2:
        return max(gaps) <= 2 * min(gaps)
    return len(gaps) > 2 and gaps[-1] <= _LATE * max(gaps[:-1])


def _sped_up(sizes: Sequence[float]) -> float:
    """The next rise, by the lesser of the last two gains in size, so that one jump does not pass for a speed-up."""
    if len(sizes) < 3:
        return 0.0
    first, second, third = sizes[-3:]
    lesser, greater = sorted([second / first, third / second])
    return second * lesser**2 if lesser > 1 and greater <= _FASTEST else 0.0
