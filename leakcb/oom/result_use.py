"""Whether the user's code will cut a result off from its graph, as a metric does, so that no backward reaches it."""

from __future__ import annotations

from leakcb.code import result_use
from leakcb.oom.calls import Calls, is_users, module_of, variable
from leakcb.support.frames import Call


def is_variable_cut_off(name: str, call: Call, calls: Calls) -> bool:
    return result_use.is_variable_cut_off(calls.stopped(call), name)


def is_forward_cut_off(calls: Calls) -> bool:
    """For the result that the running module has yet to give."""
    if not calls.forwards:
        return False
    depth = calls.forward_start
    for call in filter(is_users, calls.all[depth:]):
        if calls.program.reaches_backward(call, this_round=False) is not False:
            return False  # The module may take a gradient itself, as one that predicts forces does.
    callers = [call for call in calls.all[:depth] if not module_of(call).startswith("torch.")]
    if not callers or not is_users(callers[-1]):
        return False
    return result_use.is_result_cut_off(calls.stopped(callers[-1]), variable(calls.forwards[0], "self"))
