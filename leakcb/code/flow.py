"""Where a holder's contents go: into a backward, or back into attention. The names here are torch's and Lightning's."""

from __future__ import annotations

from leakcb.code.bytecode.routine import Does, Expr, Op, Statement, Step
from leakcb.code.code_index import ACTION_COST, CodeIndex

_BACKWARD = ("backward", "manual_backward")
_RETURNS_THE_LOSS = ("training_step", "compute_loss")
_WITHOUT_GRAPH = ("item", "detach", "float", "tolist")
_ATTENTION = ("softmax", "scaled_dot_product_attention")
_PRODUCTS = ("matmul", "bmm", "mm", "einsum", "scaled_dot_product_attention")
_ATTENTION_LAYERS = ("MultiheadAttention", "TransformerDecoder", "TransformerDecoderLayer")


def feeds_backward(index: CodeIndex, step: Step, subject: Expr, depth: int = 2) -> bool:
    """Follows the value forward through the function, and on through its return value or a call."""
    routine = step.routine
    for action in _derived(index, step, subject):
        call = action.value
        if action.does is Does.CALL:
            callees = (callee for callee, _ in index.callees(routine, call)) if call.parts[1:] else ()
            if call.callee in (*_BACKWARD, "grad") or any(set(each.code.co_names) & set(_BACKWARD) for each in callees):
                return True
        elif action.does is Does.RETURN and depth:
            callers = [mention for mention, called in index.references(routine) if called]
            if routine.code.co_name in _RETURNS_THE_LOSS:
                return True
            if any(feeds_backward(index, each, each.action.value, depth - 1) for each in callers):
                return True
    return False


def has_own_backward(index: CodeIndex, step: Step, depth: int = 2) -> bool:
    """Whether each pass through this line also runs a backward, so that what it keeps is waiting for none."""
    routine, action = step
    index.effort.spend(len(routine.actions))
    if routine.code.co_name in _RETURNS_THE_LOSS and not action.loops:
        return any(each.value.op is not Op.CONSTANT for each in routine.doing(Does.RETURN))
    if backwards := [each for each in routine.doing(Does.CALL) if each.value.callee in _BACKWARD]:
        return any(each.loops == action.loops and set(each.conditions) <= set(action.conditions) for each in backwards)
    if any(call.line in loop for call in index.function(routine).running for loop in action.loops):
        return False
    callers = [mention for mention, called in index.references(routine) if called] if depth else []
    return bool(callers) and all(has_own_backward(index, each, depth - 1) for each in callers)


def is_attended(index: CodeIndex, step: Step, subject: Expr) -> bool:
    """Whether all of it goes into attention, as a key-value cache does."""
    routine = step.routine
    for action in _derived(index, step, subject):
        nodes = list(action.value.walk())
        if any(node.callee in _PRODUCTS or (node.op is Op.ARITHMETIC and node.value == "@") for node in nodes):
            if set(routine.code.co_names) & set(_ATTENTION):
                return True
        elif action.does is Does.CALL and action.value.parts[1:]:
            callees = [callee.code for callee, _ in index.callees(routine, action.value)]
            if "past_key_values" in action.value.value or any(set(code.co_names) & set(_ATTENTION) for code in callees):
                return True
            if len(action.value.parts) > 2 and index.mentions(*_ATTENTION_LAYERS):
                return True
    return False


def _derived(index: CodeIndex, step: Step, subject: Expr) -> list[Statement]:
    """From this step on, the function's actions that use the subject or something computed from it."""
    actions, names, found = step.routine.actions, set[str](), []
    index.effort.spend(ACTION_COST * len(actions))
    for action in actions[actions.index(step.action) :]:
        value = action.value
        if not any(node is subject or node.name in names for node in value.walk()) or value.callee in _WITHOUT_GRAPH:
            continue
        found.append(action)
        target = action.target or (value.receiver if value.callee in ("append", "extend") else None)
        while target and target.op is Op.ITEM:
            target = target.parts[0]
        names |= {target.name} - {""} if target else set()
    return found
