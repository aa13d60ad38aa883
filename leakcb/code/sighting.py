"""What was seen of a holder while its code ran, as plain data."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from leakcb.code.bytecode.routine import Expr, Op
from leakcb.code.functions import FunctionKey
from leakcb.code.limits import Form, Limit
from leakcb.code.values import UNREADABLE, CallValues, Values, as_number
from leakcb.heap.objects import is_a
from leakcb.support import torch_private
from leakcb.support.frames import Line

GLOBALS: FunctionKey = ("", 0, "")
"""Takes the place of a function for an alias that is a global."""
_NEVER_COUNTS = (str, bytes, tuple, list, set, dict, type, enum.Enum, torch.dtype, torch.device)
# The generators of Python, NumPy and torch: `random`, `rand`, `randint`, `randrange` and so on.
_RANDOM = "rand"
_MOST_DEPTH = 4
_MOST_PARTS = 3


class LimitReading(NamedTuple):
    """A limit's operands at one step, with the holder's length then. An operand that is no number is None."""

    step: int
    left: float | None
    right: float | None
    size: float = 0
    tests_data: bool = False
    """Whether an operand was seen to be data, such as a loss or a name, and so no count."""

    @property
    def is_complete(self) -> bool:
        return self.left is not None and self.right is not None


@dataclass(frozen=True, eq=False)
class Sighting:
    """The result of one watch. The default is that of a holder that has not been watched."""

    step: int = -1
    """When the watch began."""
    line: Line | None = None
    """The line on which it grew."""
    aliases: frozenset[tuple[FunctionKey, str]] = frozenset()
    """The variables that were this very object, each with its function."""
    ran: frozenset[Line] = frozenset()
    """The user's lines that ran, and the first line of each function that was called."""
    fell: bool = False
    readings: Mapping[Hashable, Sequence[LimitReading]] = field(default_factory=dict)
    """By the key of each limit that was asked for, with none for a limit that did not run."""
    library_line: Line | None = None
    """The library's line on which it grew, below the user's."""
    callers: tuple[Line, ...] = ()
    """For a library's line that was watched, the user's lines that led to it, the most frequent first."""


UNSEEN = Sighting()


def read_limit(limit: Limit, values: Values, scope: CallValues, step: int, size: float) -> LimitReading:
    left = values.of(limit.left, scope)
    right = values.of(limit.right, scope)
    if limit.form is Form.OLDEST:
        right = values.oldest(right)
    if right is None:  # A limit that is set to None is one that never comes.
        right = math.inf
    tests_data = is_a(left, _NEVER_COUNTS) or is_a(right, _NEVER_COUNTS)
    tests_data = tests_data or any(_comes_from_data(each, values, scope) for each in (limit.left, limit.right))
    return LimitReading(step, as_number(left), as_number(right), size, tests_data)


def _comes_from_data(expr: Expr, values: Values, scope: CallValues, depth: int = _MOST_DEPTH) -> bool:
    """Whether a value that is not known as a number is a random draw, or is computed from a tensor or an array."""
    value = values.of(expr, scope)
    if as_number(value) is not None:
        return False
    if value is not UNREADABLE:
        return _is_data(value)
    if expr.op is Op.CALL and any(name.startswith(_RANDOM) for name in expr.parts[0].names()):
        return True
    parts = [expr.receiver, *expr.arguments] if expr.receiver else expr.parts
    return depth > 0 and any(_comes_from_data(part, values, scope, depth - 1) for part in parts[:_MOST_PARTS])


def _is_data(value: Any) -> bool:
    """A single whole number may be a counter, as a queue's pointer on a device is."""
    if is_a(value, np.ndarray):
        return True
    if not is_a(value, torch.Tensor):
        return False
    with torch_private.no_torch_function():
        return torch.Tensor.numel(value) != 1 or torch.Tensor.is_floating_point(value)
