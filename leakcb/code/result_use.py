"""Whether the code will cut a result off from its graph, as a metric does, so that no backward reaches it.

Each answer is False wherever the code leaves a doubt.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from leakcb.code.bytecode.routine import VARIABLES, Does, Expr, Op, Statement, is_top_level
from leakcb.code.effort import Effort, UnreadCodeError
from leakcb.code.liveness import Stopped
from leakcb.code.values import CallValues, Values
from leakcb.heap.objects import Reader

# No gradient passes through these methods and attributes, nor through these functions.
_METHODS = ("item", "tolist", "detach", "data", "argmax", "argmin", "argsort", "indices", "shape", "size")
_FUNCTIONS = ("float", "int", "argmax", "argmin", "argsort")
# A result is followed through this many assignments.
_DEPTH = 4


def is_variable_cut_off(stopped: Stopped, name: str) -> bool:
    return stopped.origin(name) is not None and _is_variable_cut(stopped, name, _DEPTH)


def is_result_cut_off(stopped: Stopped, function: object) -> bool:
    """For the result that the running line is about to get from calling this object."""
    call = stopped.call
    scope = CallValues(stopped.routine, dict(call.variables), call.namespace)
    values = Values(Reader(), Effort())
    on_line = (each.value for each in stopped.routine.doing(Does.CALL) if each.line == call.line)
    with contextlib.suppress(UnreadCodeError):
        results = [each for each in on_line if values.of(each.parts[0], scope) is function]
        return _is_cut(stopped, stopped.routine.statements, results.__contains__, _DEPTH)
    return False


def _is_variable_cut(stopped: Stopped, name: str, depth: int) -> bool:
    """It looks at every read in the function, since a loop may bring an earlier line round again."""
    if stopped.may_be_read_unseen(name) or stopped.is_read_by_comprehension(name):
        return False
    statements = stopped.routine.naming(name)
    return _is_cut(stopped, statements, lambda node: node.op in VARIABLES and node.name == name, depth)


def _is_cut(stopped: Stopped, statements: list[Statement], is_result: Callable[[Expr], bool], depth: int) -> bool:
    """Whether the statements use the result, and none lets its graph go further than to a variable that is cut off."""
    uses = [each for each in statements if each.does is not Does.DELETE and any(map(is_result, each.value.walk()))]
    for statement in _outermost(uses):
        if not any(map(is_result, statement.value.walk(_parts_with_gradient))):
            continue
        target = statement.target
        own_variables = VARIABLES if is_top_level(stopped.routine.code) else (Op.LOCAL,)
        if not depth or target is None or target.op not in own_variables:
            return False
        if not _is_variable_cut(stopped, target.name, depth - 1):
            return False
    return bool(uses)


def _outermost(statements: list[Statement]) -> list[Statement]:
    """Without the calls whose results another of the statements uses."""
    used: set[Expr] = set()
    for statement in statements:
        nodes = statement.value.walk()
        if statement.does is Does.CALL:
            next(nodes)  # This is the call itself.
        used.update(nodes)
    return [each for each in statements if each.does is not Does.CALL or each.value not in used]


def _parts_with_gradient(node: Expr) -> Iterable[Expr]:
    if node.op is Op.COMPARISON or (node.op is Op.ATTRIBUTE and node.name in _METHODS):
        return ()
    return node.parts[:1] if node.callee in _FUNCTIONS else node.parts
