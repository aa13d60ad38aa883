"""Sees at the end of the first step that the optimizer's state will not fit.

An optimizer makes its state in its first update. So either that is still to come, as with gradient accumulation, or
the first step has run without the state, and the second will be the first to need room for both.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from leakcb.heap.walk import paused
from leakcb.model.findings import place
from leakcb.model.gauges import HOST, Memory, Readings
from leakcb.model.sizes import format_bytes
from leakcb.oom import model_state
from leakcb.oom.calls import Calls
from leakcb.oom.diagnosis import Diagnosis
from leakcb.oom.repairs import MOST_REPAIRS
from leakcb.oom.repairs.settings import settings_of
from leakcb.oom.repairs.state import for_state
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
        crowded = [memory for memory in memories if _is_worth_a_look(memory, readings)]
        if not crowded:
            return []
        with paused():
            survey = Survey(Calls(None), seeds(), None, _SURVEY_SECONDS, in_depth=False)
            warnings = {memory: self._warning(memory, readings, survey, resumed=resumed) for memory in crowded}
        return [(memory, str(warning)) for memory, warning in warnings.items() if warning]

    def _recurring_peak(self, memory: Memory, readings: Readings) -> float:
        """How high the first step rose, as far as later steps will do the same; 0 if that is unknown."""
        peak = readings.get(memory.high_water, 0)
        # The host's peak counts mapped files, and a peak that has not moved was reached before training.
        if not memory.is_device or peak <= self._before.get(memory.high_water, 0):
            return 0
        # Memory that has gone back to the driver was a workspace that cuDNN only tried, which no later step needs.
        if readings[memory.reserved] < peak:
            return readings[memory.reserved]
        return 0 if torch.backends.cudnn.benchmark else peak

    def _warning(self, memory: Memory, readings: Readings, survey: Survey, *, resumed: bool) -> Diagnosis | None:
        state = model_state.measure(survey.inventory, memory, trains=True)
        now = readings.get(memory.allocated, readings[memory.used])
        updates = state.updates
        # A fused optimizer counts its updates on the device, and reading that would wait for it.
        is_new = now - self._before.get(memory.allocated, 0) >= _MOST_OF_IT * state.optimizer
        if updates is None and not resumed and is_new:
            updates = 1
        update_is_to_come = updates == 0 and state.has_gradients
        if not state.optimizer or not (update_is_to_come or updates == 1):
            return None

        room = _room(memory, readings)
        peak = self._recurring_peak(memory, readings)
        at_update = now + state.needed - state.present
        if update_is_to_come and at_update > room:
            when = "at the optimizer's first update"
            needed = at_update
        elif peak + state.optimizer > room and (update_is_to_come or peak > _ABOVE_THE_UPDATE * at_update):
            when = "in the first step after the optimizer's update, if the first step's peak recurs"
            needed = peak + state.optimizer
        else:
            return None
        headline = (
            f"memory {place(memory)} will run out {when}: with {format_bytes(state.optimizer)} of optimizer state "
            f"({state.optimizer_name}) it needs {format_bytes(needed)}, and there is room for {format_bytes(room)}"
        )
        repairs = for_state(state, room, settings_of(survey, state, memory), memory, at_update=needed == at_update)
        return Diagnosis("model_state", headline, repairs[:MOST_REPAIRS])


def _is_worth_a_look(memory: Memory, readings: Readings) -> bool:
    if memory.free not in readings or not (memory.is_device or memory == HOST):
        return False
    highest = max(readings[memory.used], readings.get(memory.high_water, 0) if memory.is_device else 0)
    return highest > _WORTH_A_LOOK * _room(memory, readings) > 0


def _room(memory: Memory, readings: Readings) -> int:
    return round(readings[memory.used] + readings[memory.free])
