"""What the code means to do with a holder: where it grows, and whether anything bounds or clears it."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from leakcb.model.findings import Location
from leakcb.usage import flow
from leakcb.usage.bounds import Lookup, comparisons, evaluate, guard, size_limit, slice_limit, with_definitions
from leakcb.usage.source import LOOPS, Place, Sources, identifier, identifiers
from leakcb.usage.uses import Effect, Use, assigned_value, scope_at

# Functions that run once, so what they clear is not cleared again.
_ONCE = re.compile(r"__(init|post_init|del|exit)__|setup|teardown|close|configure_\w+|on_(fit|train)_(start|begin|end)")
# Functions that a framework or Python calls again and again, though no line of the user's does.
_HOOKS = re.compile(r"on_\w+|\w+_step|\w+_end|forward|backward|compute\w*|evaluate|log|__\w+__|<lambda>")
_STARTS_A_RUN = {"LeakMonitor", "LeakCallback", "Trainer"}
_MOST_FOLLOWED = 32
_GROWTH = (Effect.GROWS, Effect.JOINS)


@dataclass(frozen=True)
class HolderUsage:
    """What the source does with a holder: where it grows, and what bounds or clears it."""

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
    spent: bool = False
    """Whether the step that adds to it also runs backward."""
    attended: bool = False
    keyed: bool = False
    """Whether it is stored into by key, which adds nothing once the keys repeat."""
    table: bool = False
    """Keyed, and read as well."""


def read_intent(
    sources: Sources, uses: list[Use], lookup: Lookup, home: tuple[str, int] | None, callers: list[tuple[str, int]]
) -> HolderUsage:
    """`lookup` gives the value of a name near the holder. For a local, `home` is its function and `callers` the
    lines that called that.
    """
    names = {use.target.name for use in uses}
    growth = [use.place for use in uses if use.effect in _GROWTH and _repeats(use.place)]
    carried = [use.place for use in uses if use.effect is Effect.CARRIES and _repeats(use.place)]
    limits = [guard(sources, place, names) for place in growth]
    bounds = [limit for limit in limits if limit] if all(limits) else []
    bounds += [slice_limit(use.place) for use in uses if use.effect is Effect.TRIMS and _repeats(use.place)]
    # `if len(x) > n: x = sample(x, n)`
    thinned = (size_limit(sources, [test for test, _ in place.conditions()], names) for place in carried)
    bounds += filter(None, thinned)
    reads = [use.place for use in uses if use.effect is Effect.READS]
    loads = [use for use in uses if use.effect in (Effect.READS, Effect.PEEKS, Effect.CALLS)]
    keyed = [place for place in growth if isinstance(place.node, ast.Subscript) and _is_stored(place)]
    fetched = any(use.effect is Effect.PEEKS and isinstance(use.place.node, (ast.Subscript, ast.Call)) for use in uses)
    periods: list[float | None] = []
    for use in uses:
        if use.effect is Effect.SHRINKS or (use.effect is Effect.RESETS and not _binds_alias(use, names)):
            # A function's own variable is new at each call, so only its callers can make that happen again.
            at_home = home is not None and scope_at(use.place) == home
            own = at_home or (use.effect is Effect.RESETS and use.target.scope is not None and _declares(use))
            for tests in _occasions(sources, use.place, (callers if at_home else []) if own else None):
                if limit := size_limit(sources, tests, names):
                    bounds.append(limit)
                elif use.effect is Effect.SHRINKS or not any(_asks_if_unset(test, names) for test in tests):
                    periods.append(_period(tests, lookup))
    values = [evaluate(limit, lookup) for limit in bounds]
    known = [period for period in periods if period is not None]
    return HolderUsage(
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
        read_whole=any(_apart_from(place, growth) for place in reads),
        detached=any(use.effect is Effect.DETACHES and _repeats(use.place) for use in uses),
        backpropagated=any(flow.feeds_backward(sources, use.place) for use in loads[:_MOST_FOLLOWED]),
        spent=bool(growth) and all(map(flow.has_own_backward, growth)),
        attended=any(map(flow.is_attended, reads)),
        keyed=bool(keyed),
        table=bool(keyed) and (fetched or bool(reads)),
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


def _asks_if_unset(test: ast.expr, names: set[str]) -> bool:
    """`if x is None: x = ...` sets a holder up; it never clears it."""
    strings = {node.value for node in ast.walk(test) if isinstance(node, ast.Constant)}
    return bool(names & strings) or any(
        isinstance(op, (ast.Is, ast.IsNot, ast.In, ast.NotIn)) and names & (identifiers(left) | identifiers(right))
        for left, op, right in comparisons(test)
    )


def _period(tests: list[ast.expr], lookup: Lookup) -> float | None:
    for test in tests:
        for node in ast.walk(test):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
                by_epoch = any("epoch" in word for word in identifiers(node.left))
                return evaluate(node.right, lookup) if by_epoch else None
    ordered = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In)
    return None if any(isinstance(op, ordered) for test in tests for _, op, _ in comparisons(test)) else 1


def _is_stored(place: Place) -> bool:
    return isinstance(getattr(place.node, "ctx", None), ast.Store) and not isinstance(place.parent.node, ast.AugAssign)


def _is_memo(place: Place) -> bool:
    """Whether it stores a value only where the key is missing."""
    if isinstance(place.node, ast.Call):  # setdefault, and nothing appended to its result
        return not isinstance(place.parent.node, ast.Attribute)
    lookups = (ast.In, ast.NotIn, ast.Is, ast.IsNot)
    tests = [op for test, _ in place.conditions() for _, op, _ in comparisons(test)]
    stores = _is_stored(place) and isinstance(place.node, ast.Subscript)
    return stores and bool(any(isinstance(op, lookups) for op in tests) or place.enclosing(ast.ExceptHandler))


def _has_shape_key(place: Place) -> bool:
    keys = with_definitions(place, place.node.slice) if isinstance(place.node, ast.Subscript) else []
    words = {word for key in keys for word in identifiers(key)}
    return bool(words & {"shape", "size", "height", "width", "seq_len"})


def _apart_from(place: Place, growth: list[Place]) -> bool:
    """Whether a read comes after the gathering, and not at each step of it."""

    def step_of(each: Place) -> ast.AST | None:
        outer = each.enclosing((*LOOPS[:3], ast.FunctionDef))
        return outer.node if outer else None

    # What a loop iterates over is read once: `for p, t in zip(predictions, targets)`.
    iterated = any(child is getattr(parent, "iter", None) for child, parent in place.within_function())
    argument = isinstance(place.parent.node, (ast.Call, ast.keyword)) and place.in_loop and not iterated
    return not argument and all(step_of(place) is not step_of(site) for site in growth)
