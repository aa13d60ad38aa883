"""Sees at the end of the first step that the optimizer's state will not fit.

An optimizer makes its state in its first update. So either that is still to come, as with gradient accumulation, or
the first step has run without the state, and the second will be the first to need room for both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from leakcb.heap.walk import paused
from leakcb.model.findings import place
from leakcb.model.gauges import HOST, Memory, Readings
from leakcb.model.sizes import format_bytes
from leakcb.oom import model_state, repairs
from leakcb.oom.calls import Calls
from leakcb.oom.survey import Survey

_SURVEY_SECONDS = 0.15
# State and scratch take at most four times the parameters, so they fit if the first step took less than this share.
_WORTH_A_LOOK = 0.3
# A peak this many times what the update can have needed was that of forward or backward.
_ABOVE_THE_UPDATE = 1.05
# The state was made in the first step if memory has risen by this share of it.
_MOST_OF_IT = 0.9


class FirstStep:
    """Gives an estimate, which may warn and must never stop a run. `before` is from the start of the stage."""

    def __init__(self, before: Readings) -> None:
        self._before = before

    def check(
        self,
        readings: Readings,
        memories: Sequence[Memory],
        seeds: Callable[[], Mapping[str, object]],
        *,
        resumed: bool,
    ) -> list[tuple[Memory, str]]:
        """A warning for each memory that will run out."""
        rooms = {each: _room(each, readings) for each in memories if each.free in readings}
        rooms = {each: room for each, room in rooms.items() if room and _highest(each, readings) > _WORTH_A_LOOK * room}
        if not rooms:
            return []
        with paused():
            survey = Survey(Calls(None), seeds(), None, _SURVEY_SECONDS, in_depth=False)
            return list(self._warnings(rooms, readings, survey, resumed=resumed))

    def _recurring_peak(self, memory: Memory, readings: Readings) -> float:
        """How high the first step rose, as far as later steps will do the same; 0 if that is unknown."""
        peak = readings.get(memory.high_water, 0)
        # A mark that has not moved is from before training, and so may be the host's, which counts mapped files.
        if not memory.is_device or peak <= self._before.get(memory.high_water, 0):
            return 0
        # What has gone back to the driver since was a trial's workspace. The cache still holds what a step needs.
        if readings[memory.reserved] < peak:
            return readings[memory.reserved]
        return 0 if torch.backends.cudnn.benchmark else peak

    def _warnings(
        self, rooms: dict[Memory, int], readings: Readings, survey: Survey, *, resumed: bool
    ) -> Iterator[tuple[Memory, str]]:
        for memory, room in rooms.items():
            state = model_state.measure(survey.inventory, memory, trains=True)
            now = readings.get(memory.allocated, readings[memory.used])
            peak = self._recurring_peak(memory, readings)
            at_update = now + state.needed - state.present
            updates = state.updates
            # A fused optimizer counts its updates on the device, and reading that would wait for it.
            is_new = now - self._before.get(memory.allocated, 0) >= _MOST_OF_IT * state.optimizer
            if updates is None and not resumed and is_new:
                updates = 1
            if not state.optimizer or updates not in (0, 1) or (updates == 0 and not state.has_gradients):
                continue
            if updates == 0 and at_update > room:
                when, needed = "at the optimizer's first update", at_update
            elif peak + state.optimizer > room and (updates == 0 or peak > _ABOVE_THE_UPDATE * at_update):
                when, needed = "in the first step after the optimizer's update", peak + state.optimizer
                when += ", if the first step's peak recurs"
            else:
                continue
            headline = (
                f"memory {place(memory)} will run out {when}: with {format_bytes(state.optimizer)} of optimizer state "
                f"({state.optimizer_name}) it needs {format_bytes(needed)}, and there is room for {format_bytes(room)}"
            )
            fixes = repairs.for_state(state, room, survey.calls.framework, memory, scratch=needed == at_update)
            rows = (f"  {'' if index else 'Fix':8} {fix}" for index, fix in enumerate(fixes))
            yield memory, "\n".join([headline, *rows])


def _room(memory: Memory, readings: Readings) -> int:
    is_for_tensors = memory.is_device or memory == HOST
    return round(readings[memory.used] + readings[memory.free]) if is_for_tensors else 0


def _highest(memory: Memory, readings: Readings) -> float:
    return max(readings[memory.used], readings.get(memory.high_water, 0) if memory.is_device else 0)
