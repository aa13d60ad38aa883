"""Whether what is left of a memory will hold only the next steps and the save. Nothing else stops a run for memory."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

from leakcb.detection.climb import RISES, Climb, Pace

_STEPS_AHEAD = 2
# For what no reading shows, such as an allocator's waste and leakcb's own last work, this share of the room is spared.
_SPARE_SHARE = 1 / 20
# As multiples of the least rise that counts: the least that is spared, and the growth that is more than noise.
_LEAST_SPARE, _LEAST_GROWTH = 64, 16
# Where the next rise is foreseen to be larger than the last, it may be this much larger still.
_ERROR = 1.25
# A checkpoint is slow to size, so that waits until growth has taken this share of what is still free.
_WORTH_SIZING = 1 / 32
# No more is spared than the present pace would take in this share of the steps so far.
_SPARED_STEPS_SHARE = 1 / 4
# Rises are recent if they all came after this share of the steps so far.
_RECENT = 1 / 4


class Response(enum.IntEnum):
    """`SAVE` is for a run that may well fit, but could not be saved later if it does not."""

    GO_ON = 0
    SAVE = 1
    STOP = 2


class Headroom(NamedTuple):
    """What one memory can still hold."""

    free: float
    """Between two steps, which is when a checkpoint is written."""
    left: float
    """The part of that which a step's peak does not need."""
    save: Callable[[], float]
    """What writing a checkpoint takes of it."""
    unsure: float = 0.0
    """What may be taken at any moment. A step is not held to that, but the last chance to save comes sooner."""


class ComingSteps(NamedTuple):
    """What is known of the steps to come."""

    run_steps: float | None = None
    """Until the run ends."""
    growth_steps: float | None = None
    """Until the growth may end, with the pass or at its holder's bound."""
    delay: int = 0
    """The steps that a request to stop takes to be agreed on."""


class Danger(NamedTuple):
    """Growth that has taken `size`, and leaves too little."""

    response: Response
    pace: Pace
    left: float
    size: float


class Closeness:
    """Follows one level of one memory. A rise under `least` is noise."""

    def __init__(self, level: float, least: float) -> None:
        self._least = least
        # New heights show growth under a sawtooth, and the present climb shows it below an earlier height.
        self._heights = Climb(level, least)
        self._climb = Climb(level, least)
        self._given_back = level
        """The greatest height before the present climb."""
        self._deepest_fall = 0.0

    def add(self, step: int, level: float, steps: int) -> float:
        """Return by how much the level is higher than ever. `steps` have passed since the reading before."""
        if self._climb.was_given_back(level):
            self._climb = Climb(level, self._least)
            self._given_back = self._heights.top
        self._deepest_fall = max(self._deepest_fall, self._heights.top - level)
        self._climb.add(step, level, steps)
        return self._heights.add(step, level, steps)

    def danger(self, step: int, room: Headroom, coming: Callable[[], ComingSteps]) -> Danger | None:
        dangers = []
        for climb in (self._heights, self._climb):
            save = room.save() if climb.gradual > _WORTH_SIZING * room.free else 0.0
            # Nearly every sample has far more room than the next rises could take.
            if room.left > climb.gradual + 2 * _STEPS_AHEAD * climb.reach + save + room.unsure:
                continue
            for pace in climb.paces(step):
                size = max(climb.gradual, pace.size * pace.rises)
                if size < _LEAST_GROWTH * self._least:
                    continue
                if response := self._judge(climb, pace, step, room, coming()):
                    dangers.append(Danger(response, pace, max(0.0, room.left), size))
        return max(dangers, key=lambda each: (each.response, each.pace.rate), default=None)

    def _judge(self, climb: Climb, pace: Pace, step: int, room: Headroom, coming: ComingSteps) -> Response:
        spare = self._spare(climb, pace, step, room)
        if coming.run_steps is not None:
            to_the_end = pace.gain(step, coming.run_steps)
            if to_the_end == 0 or to_the_end + spare / 4 <= room.left:
                return Response.GO_ON
        # This much more is taken while the ranks agree on a step.
        delayed = max(pace.next_size, pace.rate * coming.delay) if coming.delay else 0
        next_rise = pace.next_size + delayed
        # The last rise before a fall is made and given back within one step, so no reading has shown it.
        survived = climb is self._climb and climb.top <= self._given_back + 1.5 * pace.size
        steady = pace.steady and not self._may_be_chance(pace, step)
        if survived and not steady:
            return Response.GO_ON
        if survived or not steady:
            return Response.SAVE if room.left < next_rise and room.save() <= room.free else Response.GO_ON
        next_steps = pace.size + pace.rate * (_STEPS_AHEAD - 1) + delayed
        needed = max(next_steps, _ERROR * pace.next_size + delayed, next_rise + spare)
        may_end = False
        if coming.growth_steps is not None:
            # One more step shows whether the growth has ended.
            to_its_end = max(pace.next_size, pace.gain(step, coming.growth_steps + 1)) + delayed + spare / 2
            needed = min(needed, to_its_end)
            may_end = to_its_end <= room.left
        if room.left < needed:
            return Response.STOP
        save = room.save()
        # What is spared anyway holds a small checkpoint.
        if save <= spare / 2 or not room.free - room.unsure - needed < save <= room.free:
            return Response.GO_ON
        # This is the last chance to save. It is too early to stop if that would leave most of the room unused.
        return Response.SAVE if may_end or save > climb.gradual else Response.STOP

    def _spare(self, climb: Climb, pace: Pace, step: int, room: Headroom) -> float:
        """The room that is set aside for what no reading shows."""
        spare = max(_SPARE_SHARE * (room.free + climb.gradual), _LEAST_SPARE * self._least)
        # Without these two limits, a creep or a few late rises would stop a run that merely fits tightly.
        return min(spare, climb.gradual, pace.rate * step * _SPARED_STEPS_SHARE)

    def _may_be_chance(self, pace: Pace, step: int) -> bool:
        """A level that swings, as batch sizes do, may rise a few times in a row, and sets records ever more rarely."""
        swings = self._deepest_fall >= pace.size / 2
        return swings and (pace.rises < RISES or pace.since < _RECENT * step)
