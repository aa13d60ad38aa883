"""Where a holder's contents go: into a backward, or back into attention. The names here are torch's and Lightning's."""

from __future__ import annotations

from collections.abc import Iterable

from leakcb.code.backward import BACKWARD_CALLS
from leakcb.code.bytecode.routine import Does, Expr, Op, Routine, Site, Statement
from leakcb.code.effort import STATEMENT_COST
from leakcb.code.live_code import LiveCode

WITHOUT_GRAPH = ("item", "detach", "float", "tolist")
# The Trainers run backward on what these return.
_RETURNS_THE_LOSS = ("training_step", "compute_loss")
_ATTENTION = ("softmax", "scaled_dot_product_attention")
_PRODUCTS = ("matmul", "bmm", "mm", "einsum", "scaled_dot_product_attention")
_ATTENTION_LAYERS = ("MultiheadAttention", "TransformerDecoder", "TransformerDecoderLayer")


def feeds_backward(code: LiveCode, site: Site, subject: Expr, depth: int = 2) -> bool:
    """Follows the value forward through the function, and on through its return value or a call."""
    routine = site.routine
    for statement in _derived(code, site, subject):
        call = statement.value
        if statement.does is Does.CALL:
            if call.callee in BACKWARD_CALLS:
                return True
            if call.arguments and any(_backwards(callee) for callee, _ in code.callees(routine, call)):
                return True
        elif statement.does is Does.RETURN and depth:
            if routine.code.co_name in _RETURNS_THE_LOSS:
                return True
            callers = code.functions.callers(routine)
            if any(feeds_backward(code, each, each.statement.value, depth - 1) for each in callers):
                return True
    return False


def has_own_backward(code: LiveCode, site: Site, depth: int = 2) -> bool:
    """Whether each pass through this line also runs a backward, so that what it keeps is waiting for none."""
    routine, statement = site
    code.effort.spend(len(routine.statements))
    if routine.code.co_name in _RETURNS_THE_LOSS and not statement.loops:
        return any(each.value.op is not Op.CONSTANT for each in routine.doing(Does.RETURN))
    # A gradient that is computed with `create_graph` is there for a later backward.
    backwards = [each for each in _backwards(routine) if "create_graph" not in each.value.value]
    if backwards:
        conditions = set(statement.conditions)
        return any(each.loops == statement.loops and conditions.issuperset(each.conditions) for each in backwards)
    if not depth or code.functions.of(routine).runs_in(statement.loops):
        return False
    callers = code.functions.callers(routine)
    return bool(callers) and all(has_own_backward(code, each, depth - 1) for each in callers)


def is_attended(code: LiveCode, site: Site, subject: Expr) -> bool:
    """Whether all of it goes into attention, as a key-value cache does."""
    routine = site.routine
    for statement in _derived(code, site, subject):
        call = statement.value
        if any(node.callee in _PRODUCTS or node.operator == "@" for node in call.walk()):
            if _has_attention([routine]):
                return True
        elif statement.does is Does.CALL and call.arguments:
            if "past_key_values" in call.value or _has_attention(each for each, _ in code.callees(routine, call)):
                return True
            if len(call.arguments) > 1 and code.functions.mentions(*_ATTENTION_LAYERS):
                return True
    return False


def _backwards(routine: Routine) -> list[Statement]:
    return [each for each in routine.doing(Does.CALL) if each.value.callee in BACKWARD_CALLS]


def _has_attention(routines: Iterable[Routine]) -> bool:
    return any(name in routine.code.co_names for routine in routines for name in _ATTENTION)


def _derived(code: LiveCode, site: Site, subject: Expr) -> list[Statement]:
    """From this site on, the function's statements that use the subject or something computed from it."""
    statements = site.routine.statements
    code.effort.spend(STATEMENT_COST * len(statements))
    names: set[str] = set()
    found = []
    for statement in statements[statements.index(site.statement) :]:
        value = statement.value
        if value.callee in WITHOUT_GRAPH or not any(node is subject or node.name in names for node in value.walk()):
            continue
        found.append(statement)
        target = statement.target
        if target is None and value.callee in ("append", "extend"):
            target = value.receiver
        if target and (name := target.without_subscripts().name):
            names.add(name)
    return found
