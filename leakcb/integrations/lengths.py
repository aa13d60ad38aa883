"""How many items a loop will get, found without calling `len`.

A plain `for` never asks for a length, and asking can change a run: a sampler may shuffle in order to count.
"""

from __future__ import annotations

import math
import sys
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from leakcb.code.bytecode.routine import Expr, Op, Routine
from leakcb.code.effort import Effort
from leakcb.code.values import UNREADABLE, CallValues, Values, as_number, class_attribute
from leakcb.heap.objects import Reader, is_a, of_class
from leakcb.support import signals, user_code

_PLAIN = (list, tuple, range, dict, set, frozenset, str, bytes)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
# The lengths of these packages' own classes come from native code, which cannot be read and calls none of the user's.
_TABLES = ("datasets.arrow_dataset", "pandas", "pandas.core.frame", "pandas.core.series")


class Countdown:
    """The items left in one pass. A loader's length is read on demand, since that is too costly for every pass."""

    def __init__(self, iterable: object) -> None:
        self.taken = 0
        self.finished = False
        self._length: int | None = None
        self._unread: weakref.ref[object] | None = None
        if iterable is None or class_attribute(type(iterable), "__len__") is UNREADABLE:
            return
        # A weak reference would stop an array from being resized, and a tensor from being swapped.
        if of_class(type(iterable), "__weakrefoffset__") and not is_a(iterable, (torch.Tensor, np.ndarray)):
            self._unread = weakref.ref(iterable)
        else:
            self._length = length_of(iterable)

    def left(self) -> int | None:
        """None also once the pass has outlasted its length."""
        if self._unread is not None:
            iterable, self._unread = self._unread(), None
            if iterable is not None:
                self._length = length_of(iterable)
            elif self.finished:
                self._length = self.taken
        if self._length is None or self.taken > self._length:
            return None
        return self._length - self.taken


def length_of(iterable: object) -> int | None:
    """None if it has no length, or if only running code would tell it."""
    if any(type(iterable) is kind for kind in _PLAIN):
        return len(iterable)  # type: ignore[arg-type]
    call = Expr(Op.CALL, (), (Expr(Op.CONSTANT, len), Expr(Op.CONSTANT, iterable)))
    scope = CallValues(Routine(length_of.__code__), {}, {})
    with signals.suppress(Exception):  # A length is never worth an error in the user's loop.
        length = as_number(_Lengths(Reader(), Effort()).of(call, scope))
        if type(length) is int and length >= 0:
            return length
    return None


class _Lengths(Values):
    """Reads `__len__` methods from their bytecode, with help where the libraries' own cannot be followed."""

    def _length(self, obj: Any) -> Any:
        method = class_attribute(type(obj), "__len__")
        if any(type(obj) is kind for kind in (range, *_VIEWS)) or _is_table(obj):
            return len(obj)
        if method is DataLoader.__len__ and is_a(self._attribute(obj, "dataset"), IterableDataset):
            return self._streamed_batches(obj)
        if is_a(obj, user_code.namespace(sys.modules.get("tqdm.std")).get("tqdm", ())):
            iterable = self._attribute(obj, "iterable")
            return UNREADABLE if iterable is None else self._length(iterable)
        return super()._length(obj)

    def _streamed_batches(self, loader: Any) -> Any:
        rows = self._length(self._attribute(loader, "dataset"))
        size = self._attribute(loader, "batch_size")
        if as_number(rows) is None or size is None:
            return rows
        return rows // size if self._attribute(loader, "drop_last") else math.ceil(rows / size)

    def _call(self, call: Expr, scope: CallValues) -> Any:
        if call.callee in ("ceil", "floor") and len(call.parts) == 2:
            number = as_number(self._value(call.parts[1], scope))
            return UNREADABLE if number is None else getattr(math, call.callee)(number)
        return super()._call(call, scope)


def _is_table(obj: object) -> bool:
    return of_class(type(obj), "__module__") in _TABLES
