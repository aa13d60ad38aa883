"""Advice for a model whose parameters, gradients and optimizer state do not fit."""

from __future__ import annotations

from leakcb.model.gauges import HOST, Memory
from leakcb.oom.budget import StepChange
from leakcb.oom.model_state import ModelState
from leakcb.oom.repairs import FITTING_SHARE
from leakcb.oom.repairs.settings import FrameworkSettings
from leakcb.oom.repairs.wording import Fix, Repair

# An update that takes one parameter at a time holds about this many float32 copies of it.
_COPIES_IN_ADAM = 2
_COPIES_IN_ADAFACTOR = 4


def for_state(
    state: ModelState, room: int, settings: FrameworkSettings, memory: Memory, *, at_update: bool = True
) -> list[Repair]:
    """Those with which the state alone would fit, the least invasive first.

    `at_update` is whether the optimizer's update is where the memory runs out.
    """
    budget = FITTING_SHARE * room
    more_devices = _more_devices(state, settings, memory)
    repairs = []
    can_fuse = settings.fused_optimizer and state.optimizer_name in ("Adam", "AdamW")
    scratch = 0 if can_fuse else _COPIES_IN_ADAM * state.largest
    if at_update and state.scratch > scratch and state.resting + scratch <= budget:
        setting = settings.fused_optimizer if can_fuse else "foreach=False"
        repairs.append(Repair(Fix.OPTIMIZER_WITHOUT_SCRATCH, setting=setting, change=StepChange(scratch=scratch)))
    scratch = _COPIES_IN_ADAFACTOR * state.largest
    can_factor = settings.light_optimizer and state.optimizer_name != "Adafactor" and not state.sharded
    if can_factor and state.optimizer and state.parameters + state.gradients + scratch <= budget:
        change = StepChange(optimizer=0, scratch=scratch)
        repairs.append(Repair(Fix.LIGHTER_OPTIMIZER, setting=settings.light_optimizer, change=change))
    can_train_fewer = 2 * state.gradients > state.parameters and state.parameters <= budget
    if state.sharded and more_devices:
        repairs.append(more_devices)
        more_devices = None
    if can_train_fewer:
        repairs.append(Repair(Fix.TRAIN_ADAPTERS, alternative=more_devices, change=StepChange(adapters=True)))
    if state.in_float32 and state.resting / 2 <= budget:
        repairs.append(Repair(Fix.HALF_PRECISION_WEIGHTS, setting=settings.half))
    if not can_train_fewer:
        repairs.append(Repair(Fix.QUANTIZE, alternative=more_devices))
    return repairs


def _more_devices(state: ModelState, settings: FrameworkSettings, memory: Memory) -> Repair | None:
    if memory == HOST:
        return None
    if state.sharded:
        return Repair(Fix.MORE_DEVICES)
    if state.gradients:
        return Repair(Fix.SHARD, setting=settings.sharding)
    return Repair(Fix.SPREAD if settings.has_device_map else Fix.SPREAD_BY_HAND)
