"""Finds the actions that concern a holder, and says what each does to it.

The names here are those of Python's containers and of torch. A method of the user's is read, whatever it is called.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

from leakcb.code.aliases import Aliases
from leakcb.code.bytecode.routine import Does, Expr, Op, Routine, Statement, Step
from leakcb.code.code_index import CodeIndex
from leakcb.support import user_code

_GROWS = re.compile(
    r"(append|extend)(left)?|add|insert|update|setdefault|put(_nowait)?|write|submit|heappush|insort\w*|__setitem__"
    r"|(add|addcmul|lerp|copy|sub|index_copy|index_put|index_add|scatter|scatter_add)_"
)
_SHRINKS = re.compile(
    r"clear|pop(left|item)?|remove|discard|truncate|cache_clear|heap(pop|pushpop|replace)|difference_update|__delitem__"
)
_JOINS = re.compile(r"cat|concat\w*|[vhd]?stack|append|union|join")
_SELECTS = ("nlargest", "nsmallest", "topk", "filter", "sample", "choices", "islice")
_WHOLE = ("values", "items", "copy", "getvalue", "compute")
_PEEKS = ("len", "isinstance", "bool", "id", "print", "getattr", "hasattr")
_LOGS = ("log", "log_dict")


class Effect(enum.Enum):
    """What an action does to a container."""

    GROWS = enum.auto()
    JOINS = enum.auto()
    """Rebinds the name to itself and more: `x = cat([x, y])`, `text += line`."""
    CARRIES = enum.auto()
    """Rebinds the name to something computed from it, which carries its graph along."""
    SHRINKS = enum.auto()
    RESETS = enum.auto()
    TRIMS = enum.auto()
    """Keeps a part: `x = x[-n:]`, `del x[n:]`, or a filter."""
    DETACHES = enum.auto()
    READS = enum.auto()
    """Uses all of it: returns it, iterates over it or passes it on."""
    CALLS = enum.auto()
    """Calls a library's object that has it, or one of that object's methods."""
    FETCHES = enum.auto()


class Use(NamedTuple):
    """An action's effect on the holder."""

    effect: Effect
    step: Step
    subject: Expr
    """What was acted on, such as `self.parts[name]`."""


class UseFinder:
    """`is_sequence` says that storing at an index makes the holder no longer, as with a list."""

    def __init__(self, index: CodeIndex, aliases: Aliases, *, is_sequence: bool, users: bool) -> None:
        self._index, self._aliases, self._is_sequence, self._users = index, aliases, is_sequence, users

    def all(self) -> list[Use]:
        steps = (Step(routine, action) for routine in self._aliases.routines for action in routine.actions)
        return [Use(effect, step, subject) for step in steps for effect, subject in self._effects(*step)]

    def holds(self, routine: Routine, expr: Expr) -> bool:
        """Whether it is the holder, or a plain container around it."""
        position = self._aliases.position(routine, expr)
        return position is not None and self._aliases.innermost_name <= position <= self._aliases.last

    def derives(self, routine: Routine, expr: Expr, depth: int = 2) -> Iterator[Expr]:
        """The expression, and the definitions of its variables, as far as they are computed from the holder."""
        if any(self.holds(routine, node) for node in expr.walk()):
            yield expr
            return
        for node in expr.walk() if depth else ():
            stores = routine.stores(Op.LOCAL, node.value) if node.op is Op.LOCAL else []
            if len(stores) == 1 and (inner := list(self.derives(routine, stores[0].value, depth - 1))):
                yield from (expr, *inner)
                return

    def _effects(self, routine: Routine, action: Statement) -> Iterator[tuple[Effect, Expr]]:
        value = action.value
        if action.does is Does.STORE and action.target:
            yield from self._store(routine, action, action.target)
        elif action.does is Does.DELETE and value.op is Op.ITEM and self.holds(routine, value.parts[0]):
            yield Effect.TRIMS if value.parts[1].op is Op.SLICE else Effect.SHRINKS, value
        elif action.does is Does.DELETE and self._is_replaced(routine, value):
            yield Effect.RESETS, value
        elif action.does is Does.CALL:
            yield from self._call(routine, action)
        elif action.does is Does.RAISE and self.holds(routine, value):
            yield Effect.GROWS, value  # The same exception, raised again, gets a longer traceback.
        elif action.does in (Does.RETURN, Does.ITERATE):
            yield from ((Effect.READS, each) for each in self._whole(routine, value))
        for node in value.walk() if action.does is not Does.DELETE else ():
            if node.op is Op.ITEM and self._aliases.position(routine, node.parts[0]) == self._aliases.last:
                yield Effect.FETCHES, node
            elif node.op is Op.ARITHMETIC and not action.is_augmented:
                yield from ((Effect.READS, each) for part in node.parts for each in self._whole(routine, part))

    def _whole(self, routine: Routine, expr: Expr) -> list[Expr]:
        if expr.op in (Op.COLLECTION, Op.EITHER) or (expr.op is Op.ATTRIBUTE and expr.value in ("T", "mT")):
            return [each for part in expr.parts for each in self._whole(routine, part)]
        return [expr] if self.holds(routine, expr) else []

    def _call(self, routine: Routine, action: Statement) -> Iterator[tuple[Effect, Expr]]:
        call, aliases = action.value, self._aliases
        name, subject, arguments = call.callee, call.receiver or call.parts[0], call.parts[1:]
        if name == "setattr" and len(arguments) == 3:
            place = aliases.attribute_named(routine, *arguments[:2])
            yield from self._store(routine, Statement(Does.STORE, arguments[2], action.line, place), place)
            return
        if aliases.position(routine, call.parts[0]) is not None and not self._users:
            subject = call.parts[0]  # `self.metric(x)`
        while subject.callee in ("mul_", "div_") and subject.receiver:  # the first half of a running mean
            subject = subject.receiver
        if call.receiver and arguments and subject.name in ("list", "dict", "OrderedDict", "deque", "set"):
            subject = arguments[0] if subject.op is Op.GLOBAL else subject  # `dict.__setitem__(self, key, value)`
        position = aliases.position(routine, subject)
        if position == aliases.last + 1:
            yield from [(Effect.GROWS, subject)] if name in ("append", "extend") else ()
        elif call.receiver and self.holds(routine, subject) and (effect := _method(name, position == aliases.last)):
            yield effect, call if name in ("get", "setdefault") else subject
        elif (
            position is not None
            and position >= min(aliases.innermost_name - 1, aliases.first_foreign)
            and not self._users
        ):
            is_users = user_code.is_user_file(routine.code.co_filename)
            yield from [(Effect.READS if name in _WHOLE else Effect.CALLS, subject)] if is_users else ()
        for argument in arguments if name not in _PEEKS else ():
            if name in _LOGS and not self._users and aliases.position(routine, argument) is not None:
                yield Effect.SHRINKS, argument  # Lightning resets a metric that is logged.
            for each in self._whole(routine, argument):
                names = self._names_of_function(routine, call.parts[0])
                effects = {_method(name, True) for name in names if name.startswith(("heap", "insort"))} - {None}
                yield from ((effect or Effect.READS, each) for effect in effects or [Effect.READS])

    def _names_of_function(self, routine: Routine, function: Expr) -> set[str]:
        """More than one for `push = heappush if ... else heapreplace`."""
        stores = routine.stores(Op.LOCAL, function.value) if function.op is Op.LOCAL else []
        return {name for each in stores for name in each.value.names()} | function.names()

    def _is_replaced(self, routine: Routine, place: Expr) -> bool:
        position, aliases = self._aliases.position(routine, place), self._aliases
        return position is not None and not aliases.is_collected(position) and aliases.is_own(routine, place)

    def _store(self, routine: Routine, action: Statement, target: Expr) -> Iterator[tuple[Effect, Expr]]:
        value, aliases = action.value, self._aliases
        position = aliases.position(routine, target)
        sliced = target.op is Op.ITEM and target.parts[1].op is Op.SLICE and self.holds(routine, target.parts[0])
        if sliced and not self._is_sequence:  # It is written into a tensor or an array.
            yield Effect.JOINS if action.is_augmented else Effect.GROWS, target
        elif action.is_augmented and (self.holds(routine, target) or position == aliases.last + 1):
            yield Effect.JOINS, target
        elif sliced or (position is not None and position <= aliases.last and aliases.is_own(routine, target)):
            if aliases.position(routine, value) is not None and not sliced and value.op is not Op.FIELD:
                return  # It is given itself.
            sources = list(self.derives(routine, value)) if sliced or self.holds(routine, target) else []
            if sources:
                yield self._rebuilding(routine, sources), target
            elif sliced and not _is_empty(value):
                yield Effect.TRIMS, target
            elif position is not None and aliases.is_collected(position) and not _is_empty(value):
                yield from [(Effect.GROWS, target)] if position >= aliases.innermost_name else ()
            else:
                yield Effect.DETACHES if "detach" in value.names() else Effect.RESETS, target
        elif position == aliases.last + 1 and target.op is Op.ITEM and not self._is_sequence:
            yield Effect.GROWS, target

    def _rebuilding(self, routine: Routine, sources: list[Expr]) -> Effect:
        """What it means to give the holder a value that is computed from it."""
        nodes = [node for source in sources for node in source.walk()]
        callees = {node.callee for node in nodes if node.op is Op.CALL}
        cuts = [node for node in nodes if node.op is Op.ITEM and any(self.derives(routine, node.parts[0]))]
        slices = [part for cut in cuts for part in cut.parts[1].walk() if part.op is Op.SLICE]
        if any(edge.op is not Op.CONSTANT or edge.value is not None for each in slices for edge in each.parts):
            return Effect.TRIMS
        if self._detaches(routine, sources[0], nodes):
            return Effect.DETACHES
        loops = any(node.value == "comprehension" or _is_comprehension(node) for node in nodes)
        if loops or not callees.isdisjoint(_SELECTS):
            return Effect.TRIMS
        plus = any(node.op is Op.ARITHMETIC and node.value in "+|" for node in nodes)
        plus |= sources[0].op is Op.COLLECTION
        return Effect.JOINS if plus or any(map(_JOINS.fullmatch, callees)) else Effect.CARRIES

    def _detaches(self, routine: Routine, value: Expr, nodes: list[Expr]) -> bool:
        for node in nodes:
            if node.op is Op.ATTRIBUTE and node.value in ("detach", "data"):
                if any(self.derives(routine, node.parts[0])) or value.value == "comprehension":
                    return True
            elif _is_comprehension(node) and "detach" in node.value.co_names:
                return True
        # `state = cut_loose(state)`, where the helper takes nothing else.
        helpers = self._index.callees(routine, value) if value.op is Op.CALL and len(value.parts) == 2 else []
        return any(not {"detach", "data"}.isdisjoint(each.code.co_names) for each, _ in helpers)


def adds_to_container(action: Statement) -> bool:
    if action.does is Does.STORE:
        return action.is_augmented or (action.target is not None and action.target.op is Op.ITEM)
    return action.value.callee in ("append", "extend", "add")


def _method(name: str, on_holder: bool) -> Effect | None:
    if _GROWS.fullmatch(name):
        return Effect.GROWS if on_holder or name != "setdefault" else None
    if _SHRINKS.fullmatch(name):
        return Effect.SHRINKS
    if name == "get":
        return Effect.FETCHES
    return Effect.DETACHES if name == "detach_" else Effect.READS if name in (*_WHOLE, "transpose") else None


def _is_empty(value: Expr) -> bool:
    return (value.op is Op.COLLECTION and not value.parts) or (value.op is Op.CONSTANT and value.value in ((), None))


def _is_comprehension(node: Expr) -> bool:
    return node.op is Op.CONSTANT and getattr(node.value, "co_varnames", ())[:1] == (".0",)
