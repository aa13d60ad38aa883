"""What the code means to do with a holder: where it grows, and whether anything bounds or clears it."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from leakcb.diagnosis.source import LOOPS, Place, Sources, identifier, identifiers
from leakcb.diagnosis.uses import Effect, Use, assigned_value, scope_at
from leakcb.findings import Location

# Functions that run once, so what they clear is not cleared again.
_ONCE = re.compile(r"__(init|post_init|del|exit)__|setup|teardown|close|configure_\w+|on_(fit|train)_(start|begin|end)")
# Functions that a framework or Python calls again and again, though no line of the user's does.
_HOOKS = re.compile(r"on_\w+|\w+_step|\w+_end|forward|backward|compute\w*|evaluate|log|__\w+__|<lambda>")
_COUNTER = re.compile(r"size|count|step|epoch|seen|fill|stored|pos|cursor|ptr|num|len|total|^n_?$|^n_", re.IGNORECASE)
_BELOW, _ABOVE = (ast.Lt, ast.LtE, ast.NotEq), (ast.Gt, ast.GtE, ast.Eq)
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_STARTS_A_RUN = {"LeakMonitor", "LeakCallback", "Trainer"}
_GROWTH = (Effect.GROWS, Effect.JOINS)

Lookup = Callable[[str], "float | None"]


@dataclass(frozen=True)
class Intent:
    sites: tuple[Location, ...] = ()
    """The lines that add to it, likeliest first."""
    carried_at: tuple[Location, ...] = ()
    """The lines that compute it from itself."""
    joins: bool = False
    bounded: bool = False
    bound: float | None = None
    """In elements, where the code's limit can be read."""
    cleared: bool = False
    period: float | None = 1
    """The epochs that may pass between clearings; None if that is unknown, or goes by steps or size."""
    memo: bool = False
    keyed_by_shape: bool = False
    conditional: bool = False
    read_whole: bool = False
    detached: bool = False
    backpropagated: bool = False


def read_intent(
    sources: Sources, uses: list[Use], lookup: Lookup, home: tuple[str, int] | None, callers: list[tuple[str, int]]
) -> Intent:
    """`lookup` gives the value of a name near the holder. For a local, `home` is its function and `callers` the
    lines that called that.
    """
    names = {use.target.name for use in uses}
    growth = [use.place for use in uses if use.effect in _GROWTH and _repeats(use.place)]
    carried = [use.place for use in uses if use.effect is Effect.CARRIES and _repeats(use.place)]
    limits = [_guard(place, names) for place in growth]
    bounds = [limit for limit in limits if limit] if all(limits) else []
    bounds += [_slice_limit(use.place) for use in uses if use.effect is Effect.TRIMS and _repeats(use.place)]
    periods: list[float | None] = []
    for use in uses:
        if use.effect is Effect.SHRINKS or (use.effect is Effect.RESETS and not _binds_alias(use, names)):
            # A function's own variable is new at each call, so only its callers can make that happen again.
            at_home = home is not None and scope_at(use.place) == home
            own = at_home or (use.effect is Effect.RESETS and use.target.scope is not None and _declares(use))
            for tests in _occasions(sources, use.place, (callers if at_home else []) if own else None):
                limit = next((found for test in tests if (found := _size_limit(test, names))), None)
                if limit:
                    bounds.append(limit)
                elif use.effect is Effect.SHRINKS or not any(_asks_if_unset(test, names) for test in tests):
                    periods.append(_period(tests, lookup))
    values = [_evaluate(limit, lookup) for limit in bounds]
    known = [period for period in periods if period is not None]
    return Intent(
        sites=tuple(dict.fromkeys(place.location() for place in growth)),
        carried_at=tuple(dict.fromkeys(place.location() for place in carried)),
        joins=any(use.effect is Effect.JOINS for use in uses),
        bounded=bool(bounds),
        bound=max(abs(value) for value in values if value) if values and all(values) else None,
        cleared=bool(periods),
        period=max(known, default=1) if len(known) == len(periods) else None,
        memo=bool(growth) and all(_is_memo(place) for place in growth),
        keyed_by_shape=any(map(_has_shape_key, growth)),
        conditional=any(place.conditions() for place in growth),
        read_whole=any(use.effect is Effect.READS and _apart_from(use.place, growth) for use in uses),
        detached=any(use.effect is Effect.DETACHES and _repeats(use.place) for use in uses),
        backpropagated=any(_feeds_backward(use.place) for use in uses),
    )


def _called_in_loop(sources: Sources, function: Place | None, callers: list[tuple[str, int]]) -> bool:
    """Whether the function will be called again within this run; a sweep's loop starts a new run each time."""
    calls = [place for line in callers[-1:] for place in sources.on_line(*line)[:1] if place.in_loop]
    around = [function, *(call.enclosing(LOOPS) for call in calls)]
    return bool(calls) and not any(place and identifiers(place.node) & _STARTS_A_RUN for place in around)


def _repeats(place: Place) -> bool:
    name = place.function_name
    if name == "__init__":  # it repeats for what the instances share, such as a registry
        return "self" not in identifiers(place.node)
    return place.in_loop or bool(name and not _ONCE.fullmatch(name))


def _binds_alias(use: Use, names: set[str]) -> bool:
    value = assigned_value(use.place)
    while isinstance(value, ast.Subscript):
        value = value.value
    return identifier(value) in names


def _declares(use: Use) -> bool:
    """Whether the use is on a function's own variable, which is new at each call, and not on a closure's."""
    function = use.place.enclosing(ast.FunctionDef)
    return function is not None and not any(
        isinstance(node, ast.Nonlocal) and use.target.name in node.names for node in getattr(function.node, "body", ())
    )


def _occasions(
    sources: Sources, place: Place, callers: list[tuple[str, int]] | None, depth: int = 3
) -> list[list[ast.expr]]:
    """For each way in which `place` runs again and again, the tests on that way."""
    tests = [test for test, _ in place.conditions()]
    name = place.function_name
    if place.in_loop:
        return [tests]
    if callers is not None:
        return [tests] if _called_in_loop(sources, place.enclosing(ast.FunctionDef), callers) else []
    if not name or _ONCE.fullmatch(name):
        return []
    mentions = [each for each in sources.named(name) if not isinstance(each.node, ast.FunctionDef)] if depth else []
    found = []
    for mention in mentions:
        if getattr(mention.parent.node, "func", None) is not mention.node:  # handed to a thread or as a callback
            found.append(tests)
        elif mention.function_name != name or identifier(getattr(mention.node, "value", None)):
            found += [tests + outer for outer in _occasions(sources, mention, None, depth - 1)]
    return found or ([tests] if _HOOKS.fullmatch(name) or not depth else [])


def _comparisons(test: ast.expr) -> list[tuple[ast.expr, ast.cmpop, ast.expr]]:
    found = (node for node in ast.walk(test) if isinstance(node, ast.Compare))
    return [(node.left, node.ops[0], node.comparators[0]) for node in found]


def _measures(node: ast.expr, names: set[str]) -> bool:
    words = identifiers(node)
    return words == {"len", "self"} or bool(words & names and words & {"len", "shape", "size", "qsize", "numel"})


def _size_limit(test: ast.expr, names: set[str]) -> ast.expr | None:
    """`n` in a test like `len(holder) > n`."""
    for left, _, right in _comparisons(test):
        for size, limit in ((left, right), (right, left)):
            if (
                _measures(size, names)
                and not isinstance(size, ast.BinOp)
                and getattr(limit, "value", 1) not in (0, 0.0)
            ):
                return limit
    return None


def _guard(place: Place, names: set[str]) -> ast.expr | None:
    """What stops this growth, if anything: a test on the size or on a counter, or a key that wraps round."""
    for test, needed in place.conditions():
        for left, op, right in _comparisons(test):
            stays_below = isinstance(op, _BELOW if needed else _ABOVE)
            if stays_below and _measures(left, names) and getattr(right, "value", 1) != 0:
                return right
            if isinstance(op, (ast.Gt, ast.GtE) if needed else (ast.Lt, ast.LtE)) and _measures(right, names):
                return left
            counts = _COUNTER.search(identifier(left)) and "batch" not in identifier(left)
            if stays_below and counts and not isinstance(op, (ast.Eq, ast.NotEq)):
                return test  # a limit, though not one in elements
    if isinstance(place.node, ast.Subscript):
        for key in _with_definitions(place, place.node.slice):
            if isinstance(key, ast.BinOp) and isinstance(key.op, ast.Mod) and not isinstance(key.left, ast.Constant):
                return key.right
    return None


def _with_definitions(place: Place, expression: ast.expr) -> list[ast.expr]:
    stores = [
        Place(place.file, node)
        for node in place.file.named.get(identifier(expression), ())
        if isinstance(getattr(node, "ctx", None), ast.Store)
    ]
    return [expression, *(value for store in stores if (value := assigned_value(store)))]


def _slice_limit(place: Place) -> ast.expr:
    whole = place.node if isinstance(getattr(place.node, "ctx", None), ast.Del) else assigned_value(place)
    for node in ast.walk(whole or place.node):
        if isinstance(node, ast.Slice) and bool(node.lower) != bool(node.upper):
            edge, deleting = node.lower or node.upper, whole is place.node
            # `x[-n:]` and `x[:n]` keep n elements; `x[n:]` drops n, which says nothing of the size.
            if edge and (isinstance(edge, ast.UnaryOp) == bool(node.lower)) != deleting:
                return edge
    return ast.Constant(None)


def _asks_if_unset(test: ast.expr, names: set[str]) -> bool:
    """`if x is None: x = ...` sets a holder up; it never clears it."""
    strings = {node.value for node in ast.walk(test) if isinstance(node, ast.Constant)}
    return bool(names & strings) or any(
        isinstance(op, (ast.Is, ast.IsNot, ast.In, ast.NotIn)) and names & (identifiers(left) | identifiers(right))
        for left, op, right in _comparisons(test)
    )


def _period(tests: list[ast.expr], lookup: Lookup) -> float | None:
    for test in tests:
        for node in ast.walk(test):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
                by_epoch = any("epoch" in word for word in identifiers(node.left))
                return _evaluate(node.right, lookup) if by_epoch else None
    ordered = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In)
    return None if any(isinstance(op, ordered) for test in tests for _, op, _ in _comparisons(test)) else 1


def _is_memo(place: Place) -> bool:
    """Whether it stores a value only where the key is missing."""
    if isinstance(place.node, ast.Call):  # setdefault, and nothing appended to its result
        return not isinstance(place.parent.node, ast.Attribute)
    lookups = (ast.In, ast.NotIn, ast.Is, ast.IsNot)
    tests = [op for test, _ in place.conditions() for _, op, _ in _comparisons(test)]
    stores = isinstance(getattr(place.node, "ctx", None), ast.Store) and isinstance(place.node, ast.Subscript)
    return stores and bool(any(isinstance(op, lookups) for op in tests) or place.enclosing(ast.ExceptHandler))


def _has_shape_key(place: Place) -> bool:
    keys = _with_definitions(place, place.node.slice) if isinstance(place.node, ast.Subscript) else []
    words = {word for key in keys for word in identifiers(key)}
    return bool(words & {"shape", "size", "height", "width", "seq_len"})


def _apart_from(place: Place, growth: list[Place]) -> bool:
    """Whether a read comes after the gathering, and not at each step of it."""

    def step_of(each: Place) -> ast.AST | None:
        outer = each.enclosing((*LOOPS[:3], ast.FunctionDef))
        return outer.node if outer else None

    argument = isinstance(place.parent.node, (ast.Call, ast.keyword)) and place.in_loop
    return not argument and all(step_of(place) is not step_of(site) for site in growth)


def _feeds_backward(place: Place) -> bool:
    statement = place.enclosing(ast.stmt)
    if statement is None or hasattr(statement.node, "body"):
        return False
    if identifiers(statement.node) & {"backward", "manual_backward", "grad"}:
        return True
    # One assignment away: `loss = total / n`, then `loss.backward()`.
    results = {identifier(target) for target in getattr(statement.node, "targets", ())} - {identifier(place.node)}
    function = place.enclosing(ast.FunctionDef)
    calls = [node for node in ast.walk(function.node if function else place.file.tree) if isinstance(node, ast.Call)]
    return any("backward" in identifier(call.func) and results & identifiers(call) for call in calls)


def _evaluate(node: ast.expr, lookup: Lookup) -> float | None:
    if isinstance(node, ast.Constant):
        return float(node.value) if isinstance(node.value, (int, float)) else None
    if isinstance(node, ast.UnaryOp):
        return _evaluate(node.operand, lookup)
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _evaluate(node.left, lookup), _evaluate(node.right, lookup)
        return None if left is None or right is None else float(_ARITHMETIC[type(node.op)](left, right))
    return lookup(identifier(node)) if identifier(node) else None
