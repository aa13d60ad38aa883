"""A test in the code that could stop a holder's growth. Whether it will is for `bounds.py` to measure."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from leakcb.code.bytecode.routine import Expr, Routine


class Form(enum.Enum):
    """How a limit's two operands are to be read."""

    LENGTH = enum.auto()
    """The holder may have as many items as the right one says."""
    SIZE = enum.auto()
    """The left one is some measure of the holder, which is compared with the right one."""
    COUNT = enum.auto()
    """Any two numbers that are compared."""
    OLDEST = enum.auto()
    """The left one is a key that is removed, and the right one the holder, whose first key it must reach."""
    PERIOD = enum.auto()
    """The left one modulo the right one."""


@dataclass(frozen=True, eq=False)
class Limit:
    """Two operands in one routine. It refers to code alone, so it may be kept between inspections."""

    form: Form
    routine: Routine
    line: int
    left: Expr
    right: Expr
    counts: bool = False
    """Whether the code steps one of the operands up or down."""

    @property
    def key(self) -> Hashable:
        """The same whenever the code is read."""
        return self.form, self.routine.code.co_filename, self.line, *sorted(self.left.names() | self.right.names())

    @property
    def measures(self) -> bool:
        return self.form in (Form.LENGTH, Form.SIZE)


def distinct(limits: Iterable[Limit]) -> tuple[Limit, ...]:
    return tuple({limit.key: limit for limit in limits}.values())
