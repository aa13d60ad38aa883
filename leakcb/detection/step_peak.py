"""How far a step rises above the level that it leaves behind. A run dies at that peak, not at the resting level."""

from __future__ import annotations

from typing import NamedTuple

from leakcb.detection.surge import Surge

# Two peaks are taken for the same one recurring if the lower is at least this share of the higher.
_ALIKE = 0.7
_KEPT_HIGHEST, _KEPT_LATEST = 6, 2
# A recurring peak is forgotten once it has stayed away for this many of its usual gaps.
_MISSED_GAPS = 4
_LEAST_GAP_STEPS = 16


class _Sighting(NamedTuple):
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
        self._sightings: list[_Sighting] = []
        self._recurring: float | None = None
        self._heights = Surge()

    @property
    def height(self) -> float:
        return max(self._recurring or 0.0, self.measured or 0.0)

    @property
    def present_height(self) -> float:
        """No step has passed the mark, so part of a height that would is in the level already, as atop a sawtooth."""
        return self.height if self.measured and self._may_be_reset else min(self.height, self.hidden_room)

    @property
    def rate(self) -> float:
        """By how much the height itself grows per step, as when a growing tensor is copied whole at each step."""
        growth = self._heights.growth() if self._recurring else None
        return growth.rate if growth else 0.0

    @property
    def known(self) -> bool:
        # A mark that only equals the level may have just been reset by the user.
        return bool(self._recurring) or self.measured is not None

    def add(self, step: int, level: float, mark: float) -> None:
        self.hidden_room = max(0.0, mark - level)
        self.fall, self._level = max(0.0, self._level - level), level
        # A user who resets the mark just before each reading leaves it at the level.
        has_fallen = self._mark is not None and mark < self._mark
        self._may_be_reset = not self.hidden_room and (self._may_be_reset or has_fallen or not self._sightings)
        self.moved = self._mark is not None and mark != self._mark
        if self.moved:
            earlier = sorted(self._sightings[: -_KEPT_LATEST + 1], key=lambda each: each.height)[-_KEPT_HIGHEST:]
            self._sightings = [
                *sorted(earlier),
                *self._sightings[-_KEPT_LATEST + 1 :],
                _Sighting(step, self.hidden_room),
            ]
            self._heights.add(step, self.hidden_room)
        self._mark = mark
        self._recurring = self._highest_recurring(step)

    def _highest_recurring(self, now: int) -> float | None:
        for sighting in sorted(self._sightings, key=lambda each: -each.height):
            alike = [each for each in self._sightings if _ALIKE * sighting.height <= each.height <= sighting.height]
            if len(alike) < 2:
                continue
            gap = max(_LEAST_GAP_STEPS, (alike[-1].step - alike[0].step) / (len(alike) - 1))
            would_show = _ALIKE * sighting.height > self.hidden_room or alike[-1] is not self._sightings[-1]
            if not (would_show and now - alike[-1].step > _MISSED_GAPS * gap):
                return sighting.height
        return None
