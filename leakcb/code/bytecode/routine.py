"""A function's code as plain expressions and actions, alike on every version of Python."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_NAMES = (str, CodeType)


class Op(enum.Enum):
    """The kinds of expression. The comments give `value`, and then `parts`."""

    CONSTANT = enum.auto()  # the constant, which is a code object for a function that is defined here
    LOCAL = enum.auto()  # the name
    GLOBAL = enum.auto()  # the name
    ATTRIBUTE = enum.auto()  # the name; the object
    ITEM = enum.auto()  # none; the container and the key
    SLICE = enum.auto()  # none; the start and the end
    CALL = enum.auto()  # the names of the last arguments; the function and its arguments
    ARITHMETIC = enum.auto()  # the operator, such as `+` or `+=`; the operands
    COMPARISON = enum.auto()  # the operator, such as `<` or `not in`; the operands
    UNARY = enum.auto()  # `-` or `not`; the operand
    COLLECTION = enum.auto()  # `list`, `tuple`, `set`, `map`, `string` or `comprehension`; the contents
    EITHER = enum.auto()  # none; the alternatives
    ELEMENT = enum.auto()  # none; what a loop goes through
    FIELD = enum.auto()  # the index; what is unpacked
    RAISES = enum.auto()  # none; the subscripts in a `try` block
    UNKNOWN = enum.auto()


@dataclass(eq=False, slots=True)
class Expr:
    """A node of an expression."""

    op: Op
    value: Any = None
    parts: tuple[Expr, ...] = ()

    @property
    def name(self) -> str:
        """`x` for both `x` and `a.b.x`."""
        return self.value if self.op in (Op.LOCAL, Op.GLOBAL, Op.ATTRIBUTE) else ""

    @property
    def callee(self) -> str:
        """`f` for both `f(x)` and `a.f(x)`."""
        return self.parts[0].name if self.op is Op.CALL else ""

    @property
    def receiver(self) -> Expr | None:
        """`a` in `a.f(x)`."""
        return self.parts[0].parts[0] if self.op is Op.CALL and self.parts[0].op is Op.ATTRIBUTE else None

    def walk(self) -> Iterator[Expr]:
        pending, seen = [self], {self}
        while pending:
            yield (node := pending.pop())
            pending += (fresh := [part for part in node.parts if part not in seen])
            seen.update(fresh)

    def names(self) -> set[str]:
        return {node.name for node in self.walk()} - {""}


class Does(enum.Enum):
    """The kinds of action."""

    STORE = enum.auto()
    DELETE = enum.auto()
    CALL = enum.auto()
    TEST = enum.auto()
    ITERATE = enum.auto()
    RETURN = enum.auto()
    """Also `yield`."""
    RAISE = enum.auto()


class Condition(NamedTuple):
    """A test that decides whether an action runs."""

    test: Expr
    needed: bool
    """The outcome that leads to the action."""
    necessary: bool
    """False if the action can run without it, as for either half of an `or`."""
    ends_loop: bool
    """Whether the other outcome leaves the loop."""
    line: int


@dataclass(eq=False, slots=True)
class Statement:
    """A store, a call or the like. A call within a larger expression is an action of its own too."""

    does: Does
    value: Expr
    line: int
    target: Expr | None = None
    conditions: tuple[Condition, ...] = ()
    loops: tuple[frozenset[int], ...] = ()
    """The lines of each loop around it, innermost first."""
    discarded: bool = False
    """For a call, whether its result is thrown away."""

    @property
    def is_augmented(self) -> bool:
        """As `x += y`."""
        return self.does is Does.STORE and self.value.op is Op.ARITHMETIC and self.value.value.endswith("=")

    def walk(self) -> Iterator[Expr]:
        yield from self.value.walk()
        if self.target:
            yield from self.target.walk()


@dataclass(eq=False)
class Routine:
    """The actions of one function, module or comprehension, in the order in which they can run."""

    code: CodeType
    actions: list[Statement] = field(default_factory=list)

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]

    def doing(self, does: Does) -> list[Statement]:
        return [action for action in self.actions if action.does is does]

    def stores(self, op: Op, name: str) -> list[Statement]:
        return self._stores.get((op, name), [])

    def naming(self, name: str) -> list[Statement]:
        """The actions whose value has a variable, an attribute, a string or a new function of this name."""
        return self._naming.get(name, [])

    @functools.cached_property
    def _naming(self) -> dict[str, list[Statement]]:
        found: dict[str, list[Statement]] = {}
        for action in self.actions:
            values = [node.value for node in action.value.walk()]
            names = {each.co_name if type(each) is CodeType else each for each in values if type(each) in _NAMES}
            for name in names:
                found.setdefault(name, []).append(action)
        return found

    @functools.cached_property
    def _stores(self) -> dict[tuple[Op, str], list[Statement]]:
        found: dict[tuple[Op, str], list[Statement]] = {}
        for action in self.actions:
            if action.target and action.target.name:
                found.setdefault((action.target.op, action.target.name), []).append(action)
        return found


class Step(NamedTuple):
    """An action, with the routine that it is in."""

    routine: Routine
    action: Statement

    @property
    def line(self) -> tuple[str, int]:
        return self.routine.code.co_filename, self.action.line
