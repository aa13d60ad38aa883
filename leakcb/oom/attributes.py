"""When the user's code will read an attribute: in the step that failed, only once the loops are over, or never."""

from __future__ import annotations

from leakcb.code.attribute_use import AttributeUse
from leakcb.code.liveness import Need
from leakcb.oom.calls import Calls, is_trainers
from leakcb.support.frames import Call


def need(attribute: str, calls: Calls) -> Need:
    def is_in_step(call: Call) -> bool:
        depth = calls.depth_of(lambda each: each is call)
        is_in_hook = any(map(is_trainers, calls.all[:depth]))
        # With no loop at all, what follows the failed line belongs to the same step.
        has_loop = calls.trainer is not None or any(calls.stopped(each).loops for each in calls.users)
        return is_in_hook or depth >= calls.step_start or not has_loop

    return AttributeUse(calls.program, calls.users, is_in_step).need(attribute)
