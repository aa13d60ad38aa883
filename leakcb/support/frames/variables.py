"""Reads a frame's variables one at a time.

Before Python 3.13, reading `f_locals` leaves a copy of the variables in the frame, so that `del x` frees nothing.
"""

from __future__ import annotations

import ctypes
import opcode
import sys
from collections.abc import Callable, Iterator
from itertools import compress, repeat, starmap
from operator import attrgetter
from types import CellType, FrameType
from typing import Any

Variables = list[tuple[str, Any]]
# These are flags of code objects. The second covers generators, coroutines and asynchronous generators.
_CO_OPTIMIZED, CO_RESUMABLE = 0x1, 0x2A0
_NOT_AT_YIELD = frozenset(number for name, number in opcode.opmap.items() if name not in ("YIELD_VALUE", "RESUME"))
_WORD = ctypes.sizeof(ctypes.c_void_p)


def variables_of(frame: FrameType, generator: object = None) -> Variables:
    """A function's bound variables. A module or class body has none, since its names are in a namespace."""
    code = frame.f_code
    if not code.co_flags & _CO_OPTIMIZED:
        return []
    if sys.version_info >= (3, 13):  # Here `f_locals` is a view, and no longer a copy.
        # This is `frame.f_locals.items() if intact else []`, in a form that no other thread can interrupt.
        return next(starmap(frame.f_locals.items, compress([()], _is_intact(frame, generator))), [])
    cells = code.co_cellvars + code.co_freevars
    names = code.co_varnames + cells
    if sys.version_info >= (3, 11):
        names = tuple(dict.fromkeys(names))  # An argument that is also a cell has one slot, where it had two.
    found: Variables = []
    if sys.version_info >= (3, 12):
        is_intact = _is_intact(frame, generator)
        for name in names:
            try:  # As above, the test and the reading are one step.
                found += zip([name], map(_get_variable, compress([frame], is_intact), [name]), strict=False)
            except NameError:  # The variable is unbound.
                continue
    elif _SLOTS_ARE_READABLE:
        slots, first = _slots(frame, ctypes.py_object)
        for index, name in enumerate(names, first):
            try:
                value = slots[index]
                found.append((name, value.cell_contents if name in cells and type(value) is CellType else value))
            except ValueError:  # The variable is unbound.
                continue
    return found


def _is_intact(frame: FrameType, generator: Any) -> Iterator[bool]:
    """Says, whenever it is asked, whether a frame's variables may be read on Python 3.12 and later.

    Some releases free the variables of a generator that is closed at a `yield`, and then crash on reading them. This
    iterator is all C, so that when it is chained to the reading no other thread can close the generator in between.
    """
    if generator is not None and generator.gi_suspended:
        return map(attrgetter("gi_suspended"), repeat(generator))
    if not frame.f_code.co_flags & CO_RESUMABLE:
        return repeat(True)
    opcodes = map(frame.f_code.co_code.__getitem__, map(attrgetter("f_lasti"), repeat(frame)))
    return map(_NOT_AT_YIELD.__contains__, opcodes)


def _slots(frame: FrameType, kind: Any) -> tuple[Any, int]:
    """On Python 3.10 and 3.11, an array over the frame's memory, and the index in it of the first variable.

    Indexing it finds the slot and takes a reference in one step under the GIL, so the frame may be running or
    returning in another thread. The caller must hold the frame for as long as it uses the array.
    """
    if sys.version_info < (3, 11):
        # The variables are the last field of the frame object.
        return ctypes.cast(id(frame), ctypes.POINTER(kind)), FrameType.__basicsize__ // _WORD - 1
    # The object's second field points to the interpreter's frame, which moves when the function returns. This pointer
    # is that field itself and not a copy of it. The variables follow eight pointers and eight bytes of other fields.
    return ctypes.POINTER(kind).from_address(id(frame) + object.__basicsize__ + _WORD), 8 + 8 // _WORD


def _has_known_layout(first: object, second: object) -> bool:
    """Whether this call's arguments are where `_slots` expects them. It compares addresses, and follows none."""
    if sys.implementation.name != "cpython":
        return False
    if sys.version_info >= (3, 11) and FrameType.__basicsize__ != object.__basicsize__ + 11 * _WORD + 16:
        return False
    slots, index = _slots(sys._getframe(), ctypes.c_void_p)
    return [slots[index], slots[index + 1]] == [id(first), id(second)]


def c_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A function of Python's C API. The attributes of `ctypes.pythonapi` are shared, so they are left as they are."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_SLOTS_ARE_READABLE = sys.version_info < (3, 12) and _has_known_layout(object(), object())
if sys.version_info[:2] == (3, 12):
    _get_variable = c_function("PyFrame_GetVar", ctypes.py_object, ctypes.py_object, ctypes.py_object)
