"""Where a holder's contents go: into a backward, or back into attention."""

from __future__ import annotations

import ast
import re

from leakcb.usage.source import FUNCTIONS, Place, Sources, identifier, identifiers

_BACKWARD = {"backward", "manual_backward", "grad"}
_RETURNS_THE_LOSS = ("training_step", "compute_loss")
_ATTENTION = re.compile(r"[aA]ttention|[aA]ttn|softmax|(^|_)kv|KV|^_?past($|_)")


def feeds_backward(sources: Sources, place: Place, depth: int = 2) -> bool:
    """Follows names forward through the function, and on through its return value or a call."""
    start = place.enclosing(ast.stmt)
    if start is None:
        return False
    function = place.enclosing(FUNCTIONS)
    scope = function.node if function else place.file.tree
    later = [node for node in ast.walk(scope) if isinstance(node, ast.stmt) and node.lineno > start.line]
    derived: set[str] = set()
    for statement in [start.node, *sorted(later, key=lambda node: node.lineno)]:
        # Of a compound statement, only a `for` hands anything on.
        head = getattr(statement, "iter", None) if hasattr(statement, "body") else statement
        if head is None or not (statement is start.node or derived & identifiers(head)):
            continue
        calls = [node for node in ast.walk(head) if isinstance(node, ast.Call)]
        if any(identifier(call.func) in _BACKWARD for call in calls):
            return True
        if identifier(getattr(getattr(statement, "value", None), "func", None)) in (
            "item",
            "detach",
            "float",
            "tolist",
        ):
            continue
        wanted = derived | {identifier(place.node)}
        given = [
            call.func for call in calls if any(wanted & identifiers(each) for each in (*call.args, *call.keywords))
        ]
        if any(_runs_backward(sources, identifier(callee)) for callee in given):
            return True
        if isinstance(statement, ast.Return) and depth:
            callers = [each for each in sources.named(place.function_name) if not isinstance(each.node, FUNCTIONS)]
            if place.function_name in _RETURNS_THE_LOSS or any(feeds_backward(sources, c, depth - 1) for c in callers):
                return True
        targets = [*getattr(statement, "targets", ()), getattr(statement, "target", None)]
        targets += [
            each.value for each in given if isinstance(each, ast.Attribute) and each.attr in ("append", "extend")
        ]
        derived |= {name for target in targets for name in _bound_names(target)}
        derived -= {"", identifier(place.node)}
    return False


def has_own_backward(place: Place) -> bool:
    """Whether each pass through this line also runs a backward, so that what it keeps is waiting for none."""
    if place.function_name == "training_step" and not place.in_loop:
        return any(isinstance(node, ast.Return) and node.value for node in _step_of(place).body)
    simple = (node for node in _step_of(place).body if not hasattr(node, "body"))
    return any("backward" in name for node in simple for name in identifiers(node))


def is_attended(place: Place) -> bool:
    """Whether this use is part of attention, as with a key-value cache."""
    outer = [each.node for each in place.outwards() if isinstance(each.node, (ast.FunctionDef, ast.ClassDef))]
    words = {node.name for node in outer} | identifiers(_step_of(place))
    return any(map(_ATTENTION.search, words))


def _runs_backward(sources: Sources, name: str) -> bool:
    functions = [each.node for each in sources.named(name) if isinstance(each.node, FUNCTIONS)] if name else []
    return any(identifiers(function) & {"backward", "manual_backward"} for function in functions)


def _bound_names(target: ast.expr | None) -> list[str]:
    while isinstance(target, (ast.Subscript, ast.Starred)):
        target = target.value
    if isinstance(target, (ast.Tuple, ast.List)):
        return [name for each in target.elts for name in _bound_names(each)]
    return [identifier(target)]


def _step_of(place: Place) -> ast.Module:
    outer = place.enclosing((ast.For, ast.While, ast.FunctionDef))
    return ast.Module(getattr(outer and outer.node, "body", []), [])
