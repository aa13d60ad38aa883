"""A function's code as plain expressions and statements, alike on every version of Python."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from leakcb.code.bytecode.graph import FlowGraph
from leakcb.support import user_code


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


VARIABLES = (Op.LOCAL, Op.GLOBAL)
_NAMED = (*VARIABLES, Op.ATTRIBUTE)
_OPERATIONS = (Op.ARITHMETIC, Op.COMPARISON, Op.UNARY)


@dataclass(eq=False, slots=True)
class Expr:
    """A node of an expression."""

    op: Op
    value: Any = None
    parts: tuple[Expr, ...] = ()

    @property
    def name(self) -> str:
        """`x` for both `x` and `a.b.x`."""
        return self.value if self.op in _NAMED else ""

    @property
    def operator(self) -> str:
        return self.value if self.op in _OPERATIONS else ""

    @property
    def callee(self) -> str:
        """`f` for both `f(x)` and `a.f(x)`."""
        return self.parts[0].name if self.op is Op.CALL else ""

    @property
    def receiver(self) -> Expr | None:
        """`a` in `a.f(x)`."""
        if self.op is Op.CALL and self.parts[0].op is Op.ATTRIBUTE:
            return self.parts[0].parts[0]
        return None

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.parts[1:] if self.op is Op.CALL else ()

    @property
    def code(self) -> CodeType | None:
        """That of the function, class or comprehension that this defines."""
        return self.value if type(self.value) is CodeType else None

    @property
    def is_comprehension(self) -> bool:
        """Before Python 3.12 a comprehension is a function of its own, as a generator expression still is."""
        if self.code:
            return is_comprehension(self.code)
        return self.op is Op.COLLECTION and self.value == "comprehension"

    @property
    def is_slicing(self) -> bool:
        return self.op is Op.ITEM and self.parts[1].op is Op.SLICE

    @property
    def is_empty(self) -> bool:
        return self.is_constant((), None) or (self.op is Op.COLLECTION and not self.parts)

    def is_constant(self, *values: object) -> bool:
        return self.op is Op.CONSTANT and self.value in values

    def without_subscripts(self) -> Expr:
        """`a.b` for `a.b[i][j]`."""
        node = self
        while node.op is Op.ITEM:
            node = node.parts[0]
        return node

    def walk(self, parts_of: Callable[[Expr], Iterable[Expr]] = lambda node: node.parts) -> Iterator[Expr]:
        """Each node once, beginning with this one."""
        pending = [self]
        seen = {self}
        while pending:
            node = pending.pop()
            yield node
            fresh = [part for part in parts_of(node) if part not in seen]
            pending += fresh
            seen.update(fresh)

    def names(self) -> set[str]:
        return {node.name for node in self.walk()} - {""}

    def calls(self, *callees: str) -> bool:
        """Whether any part of it calls a function or a method with one of these names."""
        return any(node.callee in callees for node in self.walk())


def is_comprehension(code: CodeType) -> bool:
    return code.co_varnames[:1] == (".0",)


def is_top_level(code: CodeType) -> bool:
    """Whether it is the code of a module or of a notebook's cell."""
    return code.co_name.startswith(("<module", "<cell"))


class Does(enum.Enum):
    """The kinds of statement."""

    STORE = enum.auto()
    DELETE = enum.auto()
    CALL = enum.auto()
    TEST = enum.auto()
    ITERATE = enum.auto()
    RETURN = enum.auto()
    """Also `yield`."""
    RAISE = enum.auto()


class Condition(NamedTuple):
    """A test that decides whether a statement runs."""

    test: Expr
    needed: bool
    """The outcome that leads to the statement."""
    line: int
    necessary: bool = True
    """False if the statement can run without it, as for either half of an `or`."""
    ends_loop: bool = False
    """Whether the other outcome leaves the loop."""


@dataclass(eq=False, slots=True)
class Statement:
    """A store, a call or the like. A call within a larger expression is a statement of its own too."""

    does: Does
    value: Expr
    line: int
    target: Expr | None = None
    index: int = 0
    """That of its instruction."""
    conditions: tuple[Condition, ...] = ()
    loops: tuple[frozenset[int], ...] = ()
    """The lines of each loop around it, innermost first."""
    discarded: bool = False
    """For a call, whether its result is thrown away."""

    @property
    def is_augmented(self) -> bool:
        """Whether it is like `x += y`."""
        return self.does is Does.STORE and self.value.op is Op.ARITHMETIC and self.value.operator.endswith("=")


class Access(NamedTuple):
    """One read, store or deletion of a variable or an attribute. Defining a function counts as reading its code."""

    place: Expr
    reads: bool
    instruction: int
    line: int


@dataclass(eq=False)
class Routine:
    """One function, module or comprehension. Its statements are in the order in which they can run."""

    code: CodeType
    statements: list[Statement] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    operands: dict[int, set[Expr]] = field(default_factory=dict)
    """By line, the values that are on the stack while it runs. Those of the loops and `with`s around it are too."""
    graph: FlowGraph = field(init=False)
    loops: list[frozenset[int]] = field(default_factory=list)
    """The instructions of each `for` and `while` statement, innermost first. Comprehensions are left out."""

    @property
    def is_users(self) -> bool:
        return user_code.is_user_file(self.code.co_filename)

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]

    def doing(self, does: Does) -> list[Statement]:
        return [statement for statement in self.statements if statement.does is does]

    def sites(self) -> list[Site]:
        return [Site(self, statement) for statement in self.statements]

    def stores(self, place: Expr) -> list[Statement]:
        """The assignments to a variable, or to any attribute of this name."""
        return self._stores.get((place.op, place.name), [])

    def assigned(self, expr: Expr) -> list[Expr]:
        """The values that a local variable is given. Any other expression has none."""
        return [store.value for store in self.stores(expr)] if expr.op is Op.LOCAL else []

    def definition(self, expr: Expr) -> Expr | None:
        """The value of a local variable that is given only one."""
        values = self.assigned(expr)
        return values[0] if len(values) == 1 else None

    def naming(self, name: str) -> list[Statement]:
        """The statements whose value has a variable, an attribute, a string or a new function of this name."""
        return self._naming.get(name, [])

    @functools.cached_property
    def _naming(self) -> dict[str, list[Statement]]:
        found: dict[str, list[Statement]] = {}
        for statement in self.statements:
            values = (node.code.co_name if node.code else node.value for node in statement.value.walk())
            for name in {value for value in values if type(value) is str}:
                found.setdefault(name, []).append(statement)
        return found

    @functools.cached_property
    def _stores(self) -> dict[tuple[Op, str], list[Statement]]:
        found: dict[tuple[Op, str], list[Statement]] = {}
        for statement in self.statements:
            if statement.target and statement.target.name:
                found.setdefault((statement.target.op, statement.target.name), []).append(statement)
        return found


class Site(NamedTuple):
    """A statement, with the routine that it is in."""

    routine: Routine
    statement: Statement

    @property
    def line(self) -> tuple[str, int]:
        return self.routine.code.co_filename, self.statement.line
