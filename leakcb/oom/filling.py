"""Finds what the running loops add to: a collection of results, or a sum of losses that waits for one backward."""

from __future__ import annotations

import ast
import re

from leakcb.code import liveness, source
from leakcb.heap import tensors
from leakcb.oom.calls import PLAIN
from leakcb.oom.failure_state import FailureState, Pile


def is_being_filled(failure: FailureState, pile: Pile) -> bool:
    if pile.example.trail.root.tag.in_step and failure.calls.expects_backward is not False:
        return False
    in_hook = failure.calls.framework != PLAIN and bool(pile.example.trail.attribute and _lines(failure, pile.holder))
    return in_hook or bool(_loops_around(failure, pile.holder))


def in_training_loop(failure: FailureState, pile: Pile) -> bool:
    return any(liveness.calls_backward([loop]) for loop in _loops_around(failure, pile.holder)[:1])


def is_lost_comprehension(failure: FailureState) -> bool:
    """Whether the memory was in a comprehension's result, which no variable had, so that the unwinding freed it."""
    calls, asked = failure.calls, failure.figures.asked
    for call in reversed(calls.users):
        statement = calls.stopped(call).statement
        if statement is None or not isinstance(statement.node, (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return)):
            continue
        if any(isinstance(each, (ast.ListComp, ast.DictComp)) for each in ast.walk(statement.node)):
            joins = not source.identifiers(statement.node).isdisjoint(("cat", "concat", "stack", "vstack"))
            # The error's figures are rounded, so the parts may seem a little smaller than the whole.
            is_joining = joins and call is calls.all[-1] and asked <= 2 * failure.gone
            return is_joining or failure.lost_more_than_temporaries
    return False


def summed_loss(failure: FailureState) -> str:
    """The variable in which a running loop adds up the losses of independent passes through the model, if any."""
    if failure.graphs.passes < 2 or not failure.calls.expects_backward:
        return ""
    with_graphs = [(tensor, trail) for tensor, trail in failure.inventory.tensors if tensors.has_graph(tensor)]
    variables = {
        trail.path: tensors.layout(tensor)[0] for tensor, trail in with_graphs if not (trail.depth or trail.library)
    }
    for name in (name for name, shape in variables.items() if shape in ((), (1,))):
        for loop in _loops_around(failure, name)[:1]:
            # A state that goes from round to round joins the passes, so that none has a backward of its own.
            joined = any(shape not in ((), (1,)) and _is_carried(other, loop) for other, shape in variables.items())
            if not joined and not liveness.calls_backward([loop]):
                return name
    return ""


def _is_carried(name: str, loop: ast.AST) -> bool:
    """Whether a round reads the name before it has bound it."""
    uses = [each for each in ast.walk(loop) if isinstance(each, ast.Name) and each.id == name]
    first = min(uses, key=lambda each: (each.lineno, isinstance(each.ctx, ast.Store)), default=None)
    return first is not None and isinstance(first.ctx, ast.Load)


def _lines(failure: FailureState, holder: str) -> list[tuple[str, int]]:
    names = re.findall(r"(?<!['\"\w])[A-Za-z_]\w*", holder)
    return liveness.lines_that_fill(names[-1], failure.calls.sources) if names else []


def _loops_around(failure: FailureState, holder: str) -> list[ast.AST]:
    """The running loops in which the holder gains something, innermost first."""
    lines, calls = _lines(failure, holder), failure.calls
    return [
        loop
        for call in reversed(calls.users)
        for loop in calls.stopped(call).loops
        if any(file == call.code.co_filename and loop.lineno <= line <= (loop.end_lineno or 0) for file, line in lines)
    ]
