"""When the user's code will read an attribute: in the step that failed, only once the loops are over, or never."""

from __future__ import annotations

import ast

from leakcb.code import liveness
from leakcb.code.liveness import Need
from leakcb.code.source import FUNCTIONS, SyntaxNode
from leakcb.oom.calls import Calls, is_trainers, is_users

# The Trainers call these before the first step, and these after the last.
_SET_UP = ("__init__", "setup", "configure_model", "configure_optimizers", "on_load_checkpoint", "on_fit_start")
_WRAP_UP = ("on_train_end", "on_fit_end", "teardown")
# A function's callers are followed this many levels up, and so many of them at each.
_CALL_DEPTH, _MOST_CALLERS = 3, 8


def need(attribute: str, calls: Calls) -> Need:
    """It is `NOW` wherever the source leaves a doubt."""
    sources, running = calls.sources, {call.code.co_name for call in calls.users}
    set_up = [name for name in _SET_UP if name not in running]
    if liveness.is_read_only_in(attribute, set_up, sources):
        return Need.NEVER
    reads = [place for place in _reads(attribute, calls) if isinstance(place.node, ast.Attribute)]
    apart = [place.function_name for place in reads if not _may_run_now(place, calls, _CALL_DEPTH)]
    is_apart = len(apart) == len(reads) and liveness.is_read_only_in(attribute, apart, sources)
    return Need.LATER if is_apart else Need.NOW


def _reads(name: str, calls: Calls) -> list[SyntaxNode]:
    return [place for place in calls.sources.named(name) if isinstance(getattr(place.node, "ctx", None), ast.Load)]


def _may_run_now(place: SyntaxNode, calls: Calls, depth: int) -> bool:
    """Whether the running statements, or the loops around them, may come to this place."""
    function, name = place.enclosing(FUNCTIONS), place.function_name
    in_hook = False
    for index, call in enumerate(calls.all):
        in_hook |= is_trainers(call)
        if not is_users(call):
            continue
        stopped = calls.stopped(call)
        if stopped.statement is None:
            return True
        own = stopped.statement.enclosing(FUNCTIONS)
        if call.code.co_filename == place.file.name:
            spans = (*stopped.loops, stopped.statement.node)
            if any(_contains(span, place) for span in spans):
                return True
            if (own and own.node) is (function and function.node):
                # With no loop at all, what follows the failed line belongs to the same step.
                return in_hook or index >= calls.step_start or not _is_driven(calls)
    if not name or name in (*_SET_UP, *_WRAP_UP):
        return any(call.code.co_name == name for call in calls.users)
    callers = _reads(name, calls)
    # What the user's code never calls, a library does, and torch calls `forward` by itself.
    if not depth or not 0 < len(callers) <= _MOST_CALLERS or name == "forward":
        return True
    return any(_may_run_now(caller, calls, depth - 1) for caller in callers)


def _is_driven(calls: Calls) -> bool:
    return calls.trainer is not None or any(calls.stopped(call).loops for call in calls.users)


def _contains(span: ast.AST, place: SyntaxNode) -> bool:
    return any(each.node is span for each in place.outwards())
