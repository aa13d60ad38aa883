"""Advice for a model whose parameters, gradients and optimizer state do not fit."""

from __future__ import annotations

from leakcb.model.gauges import HOST, Memory
from leakcb.oom.model_state import ModelState
from leakcb.oom.repairs import FITTING_SHARE, MOST_REPAIRS
from leakcb.oom.repairs.settings import SETTINGS
from leakcb.oom.repairs.wording import Fix, Repair


def for_state(state: ModelState, room: int, framework: str, memory: Memory, *, at_update: bool = True) -> list[Repair]:
    """The least invasive come first. `at_update` is whether the optimizer's update is where the memory runs out."""
    settings = SETTINGS[framework]
    budget = FITTING_SHARE * room
    if memory == HOST:
        more_devices = None
    elif not state.gradients:
        more_devices = Repair(Fix.SPREAD)
    elif state.sharded:
        more_devices = Repair(Fix.MORE_DEVICES)
    else:
        more_devices = Repair(Fix.SHARD, setting=settings.sharding)

    repairs = []
    if at_update and state.scratch and state.resting <= budget:
        setting = settings.fused_optimizer if state.optimizer_name in ("Adam", "AdamW") else "foreach=False"
        repairs.append(Repair(Fix.OPTIMIZER_WITHOUT_SCRATCH, saves=state.scratch, setting=setting))
    if state.optimizer and state.optimizer_name != "Adafactor" and state.parameters + state.gradients <= budget:
        saves = state.optimizer + state.scratch
        repairs.append(Repair(Fix.LIGHTER_OPTIMIZER, saves=saves, setting=settings.light_optimizer))
    can_train_fewer = state.gradients and state.parameters <= budget
    if can_train_fewer:
        half = (state.needed - state.parameters) / 2
        repairs.append(Repair(Fix.TRAIN_FEWER_WEIGHTS, saves=half, alternative=more_devices))
    if state.in_float32 and state.resting / 2 <= budget:
        repairs.append(Repair(Fix.HALF_PRECISION_WEIGHTS, saves=state.needed / 2))
    if not can_train_fewer:
        repairs.append(Repair(Fix.QUANTIZE, alternative=more_devices))
    return repairs[:MOST_REPAIRS]
