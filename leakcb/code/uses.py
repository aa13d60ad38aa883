"""Finds the statements that concern a holder, and says what each does to it.

The names here are those of Python's containers and of torch. A method of the user's is read, whatever it is called.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

from leakcb.code.aliases import Aliases
from leakcb.code.bytecode.routine import Does, Expr, Op, Routine, Site, Statement
from leakcb.code.live_code import LiveCode

_GROWS = re.compile(
    r"(append|extend)(left)?|add|insert|update|setdefault|put(_nowait)?|write|submit|heappush|insort\w*|__setitem__"
    r"|(add|addcmul|lerp|copy|sub|index_copy|index_put|index_add|scatter|scatter_add)_"
)
_SHRINKS = re.compile(
    r"clear|pop(left|item)?|remove|discard|truncate|cache_clear|heap(pop|pushpop|replace)|difference_update|__delitem__"
)
_JOINS = re.compile(r"cat|concat\w*|[vhd]?stack|append|union|join")
_SELECTS = ("nlargest", "nsmallest", "topk", "filter", "sample", "choices", "islice")
_READS_ALL = ("values", "items", "copy", "getvalue", "compute")
# Passing the holder to one of these is no use of its contents.
_PEEKS = ("len", "isinstance", "bool", "id", "print", "getattr", "hasattr")
_CONTAINER_CLASSES = ("list", "dict", "OrderedDict", "deque", "set")
_DETACHES = frozenset(("detach", "data"))


class Effect(enum.Enum):
    """What a statement does to a container."""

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
    """Takes one item, and leaves it there."""


class Use(NamedTuple):
    """A statement's effect on the holder."""

    effect: Effect
    site: Site
    subject: Expr
    """What was acted on, such as `self.parts[name]`."""

    @property
    def key(self) -> Expr | None:
        """`k`, if the statement is like `holder[k] = value`."""
        is_store = self.subject.op is Op.ITEM and self.site.statement.target is self.subject
        return self.subject.parts[1] if is_store else None


_Effects = Iterator[tuple[Effect | None, Expr]]
"""Effects, each with its subject."""


class UseFinder:
    """`is_sequence` says that storing at an index makes the holder no longer, and `users` that it is no library's."""

    def __init__(self, code: LiveCode, aliases: Aliases, *, is_sequence: bool, users: bool) -> None:
        self._code = code
        self._aliases = aliases
        self._is_sequence = is_sequence
        self._users = users

    def all(self) -> list[Use]:
        sites = (site for routine in self._aliases.routines for site in routine.sites())
        return [Use(effect, site, subject) for site in sites for effect, subject in self._effects(site) if effect]

    def holds(self, routine: Routine, expr: Expr) -> bool:
        """Whether it is the holder, or a plain container around it."""
        position = self._aliases.position(routine, expr)
        return position is not None and self._aliases.innermost_name <= position <= self._aliases.last

    def derivation(self, routine: Routine, expr: Expr, depth: int = 2) -> list[Expr]:
        """If it is computed from the holder, the expression and the definitions that lead from it to the holder."""
        if any(self.holds(routine, node) for node in expr.walk()):
            return [expr]
        if depth:
            for definition in filter(None, map(routine.definition, expr.walk())):
                if inner := self.derivation(routine, definition, depth - 1):
                    return [expr, *inner]
        return []

    def _effects(self, site: Site) -> _Effects:
        routine, statement = site
        value = statement.value
        if statement.does is Does.DELETE:
            yield self._deleting(routine, value), value
            return
        if statement.target:
            yield self._storing(routine, statement, statement.target), statement.target
        elif statement.does is Does.CALL:
            yield from self._calling(routine, value)
        elif statement.does is Does.RAISE and self.holds(routine, value):
            yield Effect.GROWS, value  # The same exception, raised again, gets a longer traceback.
        elif statement.does in (Does.RETURN, Does.ITERATE):
            yield from self._given_whole(routine, value, Effect.READS)
        for node in value.walk():
            if node.op is Op.ITEM and self._aliases.position(routine, node.parts[0]) == self._aliases.last:
                yield Effect.FETCHES, node
            elif node.op is Op.ARITHMETIC and not statement.is_augmented:
                for part in node.parts:
                    yield from self._given_whole(routine, part, Effect.READS)

    def _given_whole(self, routine: Routine, expr: Expr, effect: Effect) -> _Effects:
        """The effect, for each place at which the expression is the holder, lists it or transposes it."""
        if expr.op in (Op.COLLECTION, Op.EITHER) or (expr.op is Op.ATTRIBUTE and expr.name in ("T", "mT")):
            for part in expr.parts:
                yield from self._given_whole(routine, part, effect)
        elif self.holds(routine, expr):
            yield effect, expr

    def _calling(self, routine: Routine, call: Expr) -> _Effects:
        arguments = call.arguments
        if call.callee == "setattr" and len(arguments) == 3:
            place = self._aliases.attribute_named(routine, arguments[0], arguments[1])
            yield self._storing(routine, Statement(Does.STORE, arguments[2], line=0), place), place
            return
        yield self._on_receiver(routine, call)
        if call.callee in _PEEKS:
            return
        # The functions of heapq and bisect change their argument, and a variable may stand for either of two.
        names = set().union(*(each.names() for each in [call.parts[0], *routine.assigned(call.parts[0])]))
        changes = {_of_method(name) for name in names if name.startswith(("heap", "insort"))}
        effects = [effect for effect in Effect if effect in changes] or [Effect.READS]
        is_logged = call.callee in ("log", "log_dict") and not self._users
        for argument in arguments:
            if is_logged and self._aliases.position(routine, argument) is not None:
                yield Effect.SHRINKS, argument  # Lightning resets a metric that is logged.
            for effect in effects:
                yield from self._given_whole(routine, argument, effect)

    def _on_receiver(self, routine: Routine, call: Expr) -> tuple[Effect | None, Expr]:
        aliases = self._aliases
        name = call.callee
        subject = self._subject_of(routine, call)
        position = aliases.position(routine, subject)
        if position is None:
            return None, subject
        if position > aliases.last:
            return Effect.GROWS if name in ("append", "extend") else None, subject
        if call.receiver and position >= aliases.innermost_name:
            # On a dict around the holder, `setdefault` only finds the holder.
            finds_holder = name == "setdefault" and position < aliases.last
            if not finds_holder and (effect := _of_method(name)):
                return effect, call if name in ("get", "setdefault") else subject
        is_librarys = not self._users and position >= min(aliases.innermost_name - 1, aliases.first_foreign)
        if is_librarys and routine.is_users:
            return Effect.READS if name in _READS_ALL else Effect.CALLS, subject
        return None, subject

    def _subject_of(self, routine: Routine, call: Expr) -> Expr:
        """The object that a call acts on."""
        subject = call.receiver or call.parts[0]
        if not self._users and self._aliases.position(routine, call.parts[0]) is not None:
            subject = call.parts[0]  # It is like `self.metric(x)`.
        while subject.callee in ("mul_", "div_") and subject.receiver:  # This is the first half of a running mean.
            subject = subject.receiver
        if call.receiver and call.arguments and subject.op is Op.GLOBAL and subject.name in _CONTAINER_CLASSES:
            return call.arguments[0]  # It is like `dict.__setitem__(self, key, value)`.
        return subject

    def _deleting(self, routine: Routine, place: Expr) -> Effect | None:
        if place.op is Op.ITEM and self.holds(routine, place.parts[0]):
            return Effect.TRIMS if place.is_slicing else Effect.SHRINKS
        position = self._aliases.position(routine, place)
        if position is None or self._aliases.is_collected(position):
            return None
        return Effect.RESETS if self._aliases.is_own(routine, place) else None

    def _storing(self, routine: Routine, statement: Statement, target: Expr) -> Effect | None:
        aliases = self._aliases
        value = statement.value
        if target.is_slicing and self.holds(routine, target.parts[0]):
            if not self._is_sequence:  # It is written into a tensor or an array.
                return Effect.JOINS if statement.is_augmented else Effect.GROWS
            return self._rebuilding(routine, value) or (Effect.RESETS if value.is_empty else Effect.TRIMS)
        position = aliases.position(routine, target)
        if position is None:
            return None
        if statement.is_augmented and position >= aliases.innermost_name:
            return Effect.JOINS
        if position > aliases.last:
            return Effect.GROWS if target.op is Op.ITEM and not self._is_sequence else None
        is_given_itself = value.op is not Op.FIELD and aliases.position(routine, value) is not None
        if is_given_itself or not aliases.is_own(routine, target):
            return None
        holds = position >= aliases.innermost_name
        if holds and (effect := self._rebuilding(routine, value)):
            return effect
        if aliases.is_collected(position) and not value.is_empty:
            return Effect.GROWS if holds else None
        return Effect.DETACHES if "detach" in value.names() else Effect.RESETS

    def _rebuilding(self, routine: Routine, value: Expr) -> Effect | None:
        """What it means to give the holder this value; None if the value is not computed from it."""
        nodes = [node for each in self.derivation(routine, value) for node in each.walk()]
        if not nodes:
            return None
        keys = [node.parts[1] for node in nodes if node.op is Op.ITEM and self.derivation(routine, node.parts[0])]
        slices = [node for key in keys for node in key.walk() if node.op is Op.SLICE]
        if not all(edge.is_constant(None) for each in slices for edge in each.parts):
            return Effect.TRIMS
        if self._detaches(routine, value, nodes):
            return Effect.DETACHES
        if any(node.is_comprehension or node.callee in _SELECTS for node in nodes):
            return Effect.TRIMS
        joins = any(node.operator in ("+", "|") or _JOINS.fullmatch(node.callee) for node in nodes)
        return Effect.JOINS if joins or value.op is Op.COLLECTION else Effect.CARRIES

    def _detaches(self, routine: Routine, value: Expr, nodes: list[Expr]) -> bool:
        for node in nodes:
            if node.op is Op.ATTRIBUTE and node.name in _DETACHES:
                if value.is_comprehension or self.derivation(routine, node.parts[0]):
                    return True
            elif node.code and node.is_comprehension and "detach" in node.code.co_names:
                return True
        # It may be like `state = cut_loose(state)`, where the helper takes nothing else.
        helpers = self._code.callees(routine, value) if len(value.arguments) == 1 else []
        return any(_DETACHES.intersection(helper.code.co_names) for helper, _ in helpers)


def adds_to_container(statement: Statement) -> bool:
    if statement.target:
        return statement.is_augmented or statement.target.op is Op.ITEM
    return statement.value.callee in ("append", "extend", "add")


def _of_method(name: str) -> Effect | None:
    if _GROWS.fullmatch(name):
        return Effect.GROWS
    if _SHRINKS.fullmatch(name):
        return Effect.SHRINKS
    if name in _READS_ALL or name == "transpose":
        return Effect.READS
    return {"get": Effect.FETCHES, "detach_": Effect.DETACHES}.get(name)
