"""Finds the places where the source uses a holder, and says what each does to it."""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass

from leakcb.usage.source import FUNCTIONS, Place, Sources, identifier, identifiers

_GROWS = re.compile(
    r"(append|extend)(left)?|add|insert|update|setdefault|put(_nowait)?|write|submit|push|heappush|insort\w*"
    r"|(add|addcmul|lerp|copy|sub|index_copy|index_put|index_add|scatter|scatter_add)_"
)
_SHRINKS = re.compile(r"clear|pop(left|item)?|remove|discard|reset|truncate|cache_clear|heap(pop|pushpop|replace)")
_JOINS = re.compile(r"cat|concat\w*|[vhd]?stack|append|union|join")
_LOGS = ("self.log", "self.log_dict", "pl_module.log", "pl_module.log_dict")
_PEEKS = ("len", "isinstance", "bool", "id", "print")


class Effect(enum.Enum):
    """What a piece of source does to a container."""

    GROWS = enum.auto()
    JOINS = enum.auto()
    """Rebinds the name to itself and more: `x = cat([x, y])`, `text += line`."""
    CARRIES = enum.auto()
    """Rebinds the name to something computed from it, which carries its graph along."""
    SHRINKS = enum.auto()
    RESETS = enum.auto()
    TRIMS = enum.auto()
    """Keeps a part: `x = x[-n:]`, `del x[n:]`."""
    DETACHES = enum.auto()
    READS = enum.auto()
    """Uses all of it: returns it, iterates over it or passes it on."""
    CALLS = enum.auto()
    PEEKS = enum.auto()


@dataclass(frozen=True)
class Target:
    """A name in the source: a local of the function at `scope`, an attribute of one of `classes`, or a global."""

    name: str
    scope: tuple[str, int] | None = None
    classes: frozenset[str] = frozenset()
    attribute: bool = False
    keys: frozenset[str] = frozenset()
    """If it is a record, the fields that are meant."""


@dataclass(frozen=True)
class Use:
    """One mention of a container in the source, with its effect."""

    effect: Effect
    place: Place
    """The whole expression that was acted on, such as `self.parts[name]`."""
    target: Target


def find_uses(sources: Sources, targets: list[Target]) -> list[Use]:
    """Follows plain aliases and the user's own helper functions."""
    pending, uses = list(dict.fromkeys(targets)), []
    for target in pending:
        for place in _references(sources, target):
            effect, acted_on = _classify(place, target.name)
            fields = set(re.findall(r"\['([^']*)'\]", ast.unparse(acted_on.node))) if target.keys else set()
            if fields and not fields & target.keys:
                continue
            uses.append(Use(effect, acted_on, target))
            if effect is Effect.PEEKS and isinstance(acted_on.node, ast.Subscript):
                uses += _growth_of_element(sources, acted_on, target)
            if effect is Effect.READS and len(pending) < 16:
                pending += [alias for alias in _aliases(sources, acted_on) if alias not in pending]
    return uses


def _growth_of_element(sources: Sources, element: Place, target: Target) -> Iterator[Use]:
    """`rows = table[key]`, then `rows.append(...)`. What else is done to one element says nothing of the whole."""
    for alias in _aliases(sources, element):
        for place in _references(sources, alias):
            if identifier(place.parent.node) in ("append", "extend"):
                yield Use(Effect.GROWS, place, target)


def scope_at(place: Place) -> tuple[str, int] | None:
    function = place.enclosing(FUNCTIONS)
    return _scope(function) if function else None


def _scope(function: Place) -> tuple[str, int]:
    # A code object's first line is its first decorator's.
    return function.file.name, min([function.line, *(d.lineno for d in getattr(function.node, "decorator_list", ()))])


def _references(sources: Sources, target: Target) -> Iterator[Place]:
    for place in sources.named(target.name, target.scope[0] if target.scope else None):
        node = place.node
        if target.scope:
            scopes = (_scope(outer) for outer in place.outwards() if isinstance(outer.node, FUNCTIONS))
            if isinstance(node, ast.Name) and target.scope in scopes:
                yield place
        elif isinstance(node, ast.Attribute):
            cls = place.enclosing(ast.ClassDef)
            on_self = identifier(node.value) == "self"
            if not on_self or (target.attribute and getattr(cls and cls.node, "name", "") in target.classes):
                yield place
        elif isinstance(node, ast.Name) and not target.attribute and not _shadowed(place, target.name):
            yield place


def _shadowed(place: Place, name: str) -> bool:
    """Whether a global's name is a local here."""
    function = place.enclosing(FUNCTIONS)
    nodes = list(ast.walk(function.node)) if function else []
    if any(isinstance(node, ast.Global) and name in node.names for node in nodes):
        return False
    stores = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return any(node.id == name for node in stores) or any(isinstance(n, ast.arg) and n.arg == name for n in nodes)


def _classify(place: Place, name: str) -> tuple[Effect, Place]:
    reference = place
    while True:
        parent = place.parent
        node, called = parent.node, getattr(parent.parent.node, "func", None) is parent.node
        if isinstance(node, ast.Subscript) and node.value is place.node:
            place = parent
        elif isinstance(node, ast.Attribute) and called and node.attr in ("setdefault", "get"):
            place = parent.parent
            if not isinstance(place.parent.node, (ast.Attribute, ast.Subscript)):
                return Effect.GROWS if node.attr == "setdefault" else Effect.PEEKS, place
        elif isinstance(node, ast.Attribute) and called:
            if node.attr in ("mul_", "div_"):  # the first half of a running mean
                place = parent.parent
                continue
            return _method(node.attr), place
        else:
            break
    context = getattr(place.node, "ctx", None)
    sliced = isinstance(place.node, ast.Subscript) and isinstance(place.node.slice, ast.Slice)
    if isinstance(context, ast.Del):
        return Effect.TRIMS if sliced else Effect.SHRINKS, place
    if isinstance(context, ast.Store):
        return _store(place, name, element=place is not reference, sliced=sliced), place
    if isinstance(node, ast.Raise):  # the same exception, raised again, gets a longer traceback
        return Effect.GROWS, place
    if isinstance(node, ast.Call) and node.func is place.node:
        return Effect.CALLS, place
    if place is reference and isinstance(node, ast.Call) and ast.unparse(node.func) in _LOGS:
        return Effect.SHRINKS, place  # Lightning resets a metric that is logged
    if isinstance(node, ast.Call) and identifier(node.func).startswith(("heap", "insort")):
        return _method(identifier(node.func)), place
    peeks = place is not reference and not (isinstance(place.node, ast.Subscript) and _is_key(place.node.slice))
    if peeks or isinstance(node, (ast.Compare, ast.If, ast.While, ast.BoolOp, ast.UnaryOp, ast.Attribute)):
        return Effect.PEEKS, place
    return Effect.PEEKS if isinstance(node, ast.Call) and identifier(node.func) in _PEEKS else Effect.READS, place


def _is_key(index: ast.expr) -> bool:
    return isinstance(index, ast.Constant) and isinstance(index.value, str)


def _method(name: str) -> Effect:
    if _GROWS.fullmatch(name):
        return Effect.GROWS
    if _SHRINKS.fullmatch(name):
        return Effect.SHRINKS
    if name == "detach_":
        return Effect.DETACHES
    return Effect.READS if name in ("values", "items", "copy", "compute", "getvalue") else Effect.CALLS


def assigned_value(place: Place) -> ast.expr | None:
    statement = place.enclosing(ast.stmt)
    value: ast.expr | None = getattr(statement and statement.node, "value", None)
    group = place.parent.node
    if isinstance(group, ast.Tuple) and isinstance(value, ast.Tuple) and len(group.elts) == len(value.elts):
        return value.elts[group.elts.index(place.node)]  # type: ignore[arg-type]
    return value


def _store(place: Place, name: str, *, element: bool, sliced: bool) -> Effect:
    if isinstance(place.parent.node, ast.AugAssign):
        return Effect.JOINS
    value = assigned_value(place)
    if value is None:  # a loop variable, or `with ... as`
        return Effect.PEEKS
    empty = isinstance(value, (ast.List, ast.Tuple)) and not value.elts
    if name not in identifiers(value):
        if element and not (empty and (sliced or _is_key(place.node.slice))):  # type: ignore[attr-defined]
            return Effect.GROWS
        return Effect.DETACHES if "detach" in identifiers(value) else Effect.RESETS
    nodes = list(ast.walk(value))
    calls = [identifier(node.func) for node in nodes if isinstance(node, ast.Call)]
    cuts = [node for node in nodes if isinstance(node, ast.Subscript) and name in identifiers(node.value)]
    if (
        any(isinstance(part, ast.Slice) and (part.lower or part.upper) for cut in cuts for part in ast.walk(cut.slice))
        or any(isinstance(node, ast.comprehension) and node.ifs for node in nodes)
        or {"nlargest", "nsmallest", "topk", "filter"} & set(calls)
    ) and not (element and not sliced):
        return Effect.TRIMS
    outermost = identifier(value.func) if isinstance(value, ast.Call) else ""
    if re.search("detach|repackage", outermost) or any(_detaches(node, name, value) for node in nodes):
        return Effect.DETACHES
    plus = any(isinstance(node, (ast.Starred, ast.Add, ast.BitOr, ast.JoinedStr, ast.Dict)) for node in nodes)
    return Effect.JOINS if any(map(_JOINS.fullmatch, calls)) or plus else Effect.CARRIES


def _detaches(node: ast.AST, name: str, value: ast.expr) -> bool:
    if not (isinstance(node, ast.Attribute) and node.attr in ("detach", "data")):
        return False
    return name in identifiers(node.value) or any(isinstance(each, ast.comprehension) for each in ast.walk(value))


def _aliases(sources: Sources, place: Place) -> Iterator[Target]:
    parent = place.parent.node
    if isinstance(parent, ast.Assign) and parent.value is place.node:
        for target in parent.targets:
            if isinstance(target, ast.Name):
                yield Target(target.id, scope_at(place))
            elif isinstance(target, ast.Attribute) and (cls := place.enclosing(ast.ClassDef)):
                yield Target(target.attr, classes=frozenset([getattr(cls.node, "name", "")]), attribute=True)
    elif isinstance(parent, ast.Call) and place.node in parent.args and (callee := identifier(parent.func)):
        for found in sources.named(callee):
            if isinstance(found.node, ast.FunctionDef):
                names = [arg.arg for arg in found.node.args.args if arg.arg not in ("self", "cls")]
                if (index := parent.args.index(place.node)) < len(names):
                    yield Target(names[index], _scope(found))
