"""How far a step rises above the level that it leaves behind. A run dies at that peak, not at the resting level."""

from __future__ import annotations

from typing import NamedTuple

from leakcb.detection.surge import Surge

# Two peaks are taken for the same one recurring if the lower is at least this share of the higher.
_ALIKE = 0.7
# Besides the last two moves of the mark, so many of the highest are kept.
_KEPT_HIGHEST = 6
# A recurring peak is forgotten once it has stayed away for this many of its usual gaps.
_MISSED_GAPS = 4
_LEAST_GAP_STEPS = 16


class _Move(NamedTuple):
    """A step at which the high-water mark moved, and how far above the resting level it then stood."""

    step: int
    height: float


class StepPeak:
    """Works from the process's high-water mark, which is never reset.

    While memory grows, a peak that recurs moves the mark each time. One that passed, as at loading, moves it once.
    """

    def __init__(self) -> None:
        self.measured: float | None = None
        """The height from a direct measurement, for steps that stay under an earlier, higher mark."""
        self.hidden_room = 0.0
        """How high a step could rise without moving the mark."""
        self.moved = False
        """Whether the mark has moved since the reading before."""
        self.fall = 0.0
        """By how much the level has fallen since the reading before."""
        self._level = 0.0
        self._mark: float | None = None
        self._may_be_reset = True
        self._moves: list[_Move] = []
        self._recurring: float | None = None
        self._heights = Surge()

    @property
    def height(self) -> float:
        return max(self._recurring or 0.0, self.measured or 0.0)

    @property
    def present_height(self) -> float:
        """The height above the present level. No step has passed the mark, so the distance to it is the most."""
        return self.height if self.measured and self._may_be_reset else min(self.height, self.hidden_room)

    @property
    def rate(self) -> float:
        """By how much the height itself grows per step, as when a growing tensor is copied whole at each step."""
        growth = self._heights.growth() if self._recurring else None
        return growth.rate if growth else 0.0

    @property
    def known(self) -> bool:
        return bool(self._recurring) or self.measured is not None

    def add(self, step: int, level: float, mark: float) -> None:
        self.hidden_room = max(0.0, mark - level)
        self.fall = max(0.0, self._level - level)
        self._level = level
        # A user who resets the mark just before each reading leaves it at the level.
        has_fallen = self._mark is not None and mark < self._mark
        self._may_be_reset = not self.hidden_room and (self._may_be_reset or has_fallen or not self._moves)
        self.moved = self._mark is not None and mark != self._mark
        if self.moved:
            highest = sorted(self._moves[:-1], key=lambda each: each.height)[-_KEPT_HIGHEST:]
            self._moves = [*sorted(highest), *self._moves[-1:], _Move(step, self.hidden_room)]
            self._heights.add(step, self.hidden_room)
        self._mark = mark
        self._recurring = self._highest_recurring(step)

    def _highest_recurring(self, now: int) -> float | None:
        for move in sorted(self._moves, key=lambda each: -each.height):
            alike = [each for each in self._moves if _ALIKE * move.height <= each.height <= move.height]
            if len(alike) < 2:
                continue
            gap = max(_LEAST_GAP_STEPS, (alike[-1].step - alike[0].step) / (len(alike) - 1))
            # A peak is forgotten only if it would have moved the mark, had it come again.
            would_show = _ALIKE * move.height > self.hidden_room or alike[-1] is not self._moves[-1]
            is_overdue = now - alike[-1].step > _MISSED_GAPS * gap
            if not (would_show and is_overdue):
                return move.height
        return None
