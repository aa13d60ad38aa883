"""Reads a holder's limit from the source: a test on its size or on a counter, a slice, a key that wraps round."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable

from leakcb.usage.source import LOOPS, Place, Sources, identifier, identifiers
from leakcb.usage.uses import assigned_value

Lookup = Callable[[str], "float | None"]

_COUNTER = re.compile(r"size|count|step|epoch|seen|fill|stored|pos|cursor|ptr|num|len|total|^n_?$|^n_", re.IGNORECASE)
_FULL = re.compile(r"_*((is|has|at)_?)?(full|filled|room|space|capacity)|\w+_full")
_BELOW, _ABOVE = (ast.Lt, ast.LtE, ast.NotEq), (ast.Gt, ast.GtE, ast.Eq)
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_UNKNOWN = ast.Constant(None)


def comparisons(test: ast.expr) -> list[tuple[ast.expr, ast.cmpop, ast.expr]]:
    found = (node for node in ast.walk(test) if isinstance(node, ast.Compare))
    return [(node.left, node.ops[0], node.comparators[0]) for node in found]


def size_limit(sources: Sources, tests: list[ast.expr], names: set[str]) -> ast.expr | None:
    """`n` in a test like `len(holder) > n`."""
    direct = (_compared_size(test, names) for test in tests)
    return next(filter(None, direct), None) or _behind_a_name(sources, tests, names)


def guard(sources: Sources, place: Place, names: set[str]) -> ast.expr | None:
    """What stops this growth, if anything."""
    conditions = place.conditions()
    for test, needed in conditions:
        for left, op, right in comparisons(test):
            stays_below = isinstance(op, _BELOW if needed else _ABOVE)
            if stays_below and _measures(left, names) and getattr(right, "value", 1) != 0:
                return right
            if isinstance(op, (ast.Gt, ast.GtE, ast.Eq) if needed else (ast.Lt, ast.LtE)) and _measures(right, names):
                # `if index >= len(ring)`: the limit is where the index wraps round, not where it is now.
                moves = any(
                    store.in_loop or store.function_name not in ("", "__init__") for store in _stores(place, left)
                )
                return _modulus(place, left) or (_UNKNOWN if moves else left)
            ordered = stays_below and not isinstance(op, (ast.Eq, ast.NotEq))
            if ordered and _counts_along(place, left) and not _ends_loop(Place(place.file, test)):
                return _UNKNOWN  # a limit, though not one in elements
    wraps = _modulus(place, place.node.slice) if isinstance(place.node, ast.Subscript) else None
    return wraps or _behind_a_name(sources, [test for test, _ in conditions], names)


def slice_limit(place: Place) -> ast.expr:
    whole = place.node if isinstance(getattr(place.node, "ctx", None), ast.Del) else assigned_value(place)
    for node in ast.walk(whole or place.node):
        if isinstance(node, ast.Slice) and bool(node.lower) != bool(node.upper):
            edge, deleting = node.lower or node.upper, whole is place.node
            # `x[-n:]` and `x[:n]` keep n elements; `x[n:]` drops n, which says nothing of the size.
            if edge and (isinstance(edge, ast.UnaryOp) == bool(node.lower)) != deleting:
                return edge
    return _UNKNOWN


def with_definitions(place: Place, expression: ast.expr) -> list[ast.expr]:
    return [expression, *(value for store in _stores(place, expression) if (value := assigned_value(store)))]


def evaluate(node: ast.expr, lookup: Lookup) -> float | None:
    if isinstance(node, ast.Constant):
        return float(node.value) if isinstance(node.value, (int, float)) else None
    if isinstance(node, ast.UnaryOp):
        return evaluate(node.operand, lookup)
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = evaluate(node.left, lookup), evaluate(node.right, lookup)
        return None if left is None or right is None else float(_ARITHMETIC[type(node.op)](left, right))
    return lookup(identifier(node)) if identifier(node) else None


def _measures(node: ast.expr, names: set[str]) -> bool:
    words = identifiers(node)
    return words == {"len", "self"} or bool(words & names and words & {"len", "shape", "size", "qsize", "numel"})


def _compared_size(test: ast.expr, names: set[str]) -> ast.expr | None:
    for left, _, right in comparisons(test):
        for size, limit in ((left, right), (right, left)):
            if _measures(size, names) and not isinstance(size, ast.BinOp) and getattr(limit, "value", 1) != 0:
                return limit
    return None


def _behind_a_name(sources: Sources, tests: list[ast.expr], names: set[str]) -> ast.expr | None:
    """The limit in a test that is only a flag or a predicate, such as `self.full` or `self.is_full()`."""
    while tests:
        test, *tests = tests
        if isinstance(test, (ast.BoolOp, ast.UnaryOp, ast.Call)):
            tests += getattr(test, "values", None) or [getattr(test, "operand", None) or test.func]  # type: ignore[union-attr]
        elif name := identifier(test):
            for place in sources.named(name):
                if isinstance(place.node, ast.FunctionDef):
                    meanings = [each.value for each in ast.walk(place.node) if isinstance(each, ast.Return)]
                elif isinstance(getattr(place.node, "ctx", None), ast.Store):
                    meanings = [assigned_value(place), *(each for each, _ in place.conditions())]
                else:
                    continue
                if limit := next(filter(None, (_compared_size(each, names) for each in meanings if each)), None):
                    return limit
            if _FULL.fullmatch(name):
                return _UNKNOWN
    return None


def _stores(place: Place, expression: ast.expr) -> list[Place]:
    nodes = place.file.named.get(identifier(expression), ())
    return [Place(place.file, node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]


def _modulus(place: Place, expression: ast.expr) -> ast.expr | None:
    for value in with_definitions(place, expression):
        if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mod) and not isinstance(value.left, ast.Constant):
            return value.right
    wrapped = (store.parent.node for store in _stores(place, expression))
    return next((each.value for each in wrapped if isinstance(each, ast.AugAssign) and type(each.op) is ast.Mod), None)


def _counts_along(place: Place, counter: ast.expr) -> bool:
    """Whether the counter advances whenever `place` runs, which a count of errors does not."""
    name = identifier(counter)
    if not _COUNTER.search(name) or "batch" in name:
        return False
    stores, tests = _stores(place, counter), {test for test, _ in place.conditions()}
    advancing = (
        (store.in_loop or _changes(store, name))
        and {test for test, _ in store.conditions()} <= tests
        and not store.enclosing(ast.ExceptHandler)
        for store in stores
    )
    return not stores or "step" in name or "epoch" in name or any(advancing)


def _changes(store: Place, name: str) -> bool:
    value = assigned_value(store)
    return isinstance(store.parent.node, ast.AugAssign) or bool(value and identifiers(value) & {name, "len", "min"})


def _ends_loop(test: Place) -> bool:
    """`while step < steps` and `if step >= steps: break` limit the run, not what it keeps."""
    statement = test.parent.node
    last = statement.body[-1] if isinstance(statement, ast.If) else None
    leaves = isinstance(last, (ast.Break, ast.Return)) and any(isinstance(p, LOOPS) for _, p in test.within_function())
    return isinstance(statement, ast.While) or leaves
