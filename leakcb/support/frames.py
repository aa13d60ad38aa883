"""The only module that touches frames. It hands out plain data and values, and never a frame.

Before Python 3.13, reading `f_locals` leaves a copy of the variables in the frame, so that `del x` frees nothing.
A function installed with `sys.settrace` makes that copy too, and then writes it back, which can undo an assignment by
another thread. So variables are read here one at a time, and tracing goes around `sys.settrace`.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple

from leakcb.support import user_code

Line = tuple[str, int]
Variables = list[tuple[str, Any]]
_CO_OPTIMIZED = 1
_WORD = ctypes.sizeof(ctypes.c_void_p)


class Call(NamedTuple):
    """A copy of what a frame holds. It refers to the user's objects, so drop it once it has been read."""

    code: CodeType
    line: int
    namespace: dict[str, Any]
    variables: Variables


def running_calls() -> list[Call]:
    """The current thread's calls, outermost first, without leakcb's own."""
    return [_call(frame) for frame in _stack()]


def other_threads_calls() -> list[list[Call]]:
    """For each other thread, its calls of the user's code, outermost first."""
    return [[_call(frame) for frame in stack if _is_users(frame)] for stack in _other_stacks().values()]


def other_threads_lines() -> dict[int, list[Line]]:
    """The lines that each other thread is running, outermost first."""
    return {thread: [_line(frame) for frame in stack] for thread, stack in _other_stacks().items()}


def running_modules(thread: int | None = None) -> list[str]:
    """The module of each call in a thread, by default the current one, outermost first, without leakcb's own."""
    return [_module(frame) for frame in _stack(thread)]


def running_lines(thread: int | None = None) -> list[Line]:
    """The line of each call in a thread, by default the current one, outermost first, without leakcb's own."""
    return [_line(frame) for frame in _stack(thread)]


def find_self(cls: type, module_prefix: str) -> object | None:
    """The `self` of the innermost running method that is in a module with this prefix and whose `self` is a `cls`."""
    for frame in reversed(_stack()):
        if _module(frame).startswith(module_prefix):
            found: object = dict(_variables(frame)).get("self")
            if issubclass(type(found), cls):
                return found
    return None


def traceback_calls(error: BaseException) -> list[Call]:
    """The calls that an error has passed through, outermost first."""
    return [_call(frame) for frame, _ in _traceback(error)]


def traceback_lines(error: BaseException) -> list[Line]:
    """The lines that an error has passed through, outermost first."""
    return [(frame.f_code.co_filename, line) for frame, line in _traceback(error)]


def generator_variables(generator: Any) -> Variables:
    """The variables of a suspended generator. Those of a running one are found through its thread."""
    frame = None if generator.gi_running else generator.gi_frame
    return _variables(frame) if frame else []


def code_of(obj: object) -> CodeType | None:
    """The code of a frame that was met in the heap, and None for any other object."""
    return obj.f_code if type(obj) is FrameType else None


def _stack(thread: int | None = None) -> list[FrameType]:
    # Leaving out leakcb's frames also avoids a cycle, in which a frame's variable holds that very frame.
    frames = _outwards(sys._getframe(1)) if thread in (None, get_ident()) else _other_stacks().get(thread, [])[::-1]
    return [frame for frame in frames if not user_code.is_own_file(frame.f_code.co_filename)][::-1]


def _other_stacks() -> dict[int | Any, list[FrameType]]:
    # Python 3.11 can start a collection while it builds another thread's frame object, and then deadlock or crash.
    pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    try:
        if pause:
            gc.disable()
        tops = sys._current_frames()
        del tops[get_ident()]
        return {thread: list(_outwards(top))[::-1] for thread, top in tops.items()}
    finally:
        if pause:
            gc.enable()


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _traceback(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    entry = error.__traceback__
    while entry is not None:
        yield entry.tb_frame, entry.tb_lineno or 0
        entry = entry.tb_next


def _call(frame: FrameType) -> Call:
    return Call(frame.f_code, frame.f_lineno or 0, frame.f_globals, _variables(frame))


def _line(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno or 0


def _module(frame: FrameType) -> str:
    name = dict.get(frame.f_globals, "__name__")
    return name if type(name) is str else ""


def _is_users(frame: FrameType) -> bool:
    return user_code.is_user_file(frame.f_code.co_filename)


def _variables(frame: FrameType) -> Variables:
    """A function's bound variables. A module or class body has none, since its names are in a namespace."""
    code = frame.f_code
    if not code.co_flags & _CO_OPTIMIZED:
        return []
    if sys.version_info >= (3, 13):
        return list(frame.f_locals.items())  # This is a view, and no longer a copy.
    cells = code.co_cellvars + code.co_freevars
    names = code.co_varnames + cells
    if sys.version_info >= (3, 11):
        names = tuple(dict.fromkeys(names))  # An argument that is also a cell has one slot, where it had two.
    found = []
    if sys.version_info >= (3, 12):
        for name in names:
            try:
                found.append((name, _get_variable(ctypes.py_object(frame), name)))
            except NameError:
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


def _c_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A function of Python's C API. The attributes of `ctypes.pythonapi` are shared, so they are left as they are."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_SLOTS_ARE_READABLE = sys.version_info < (3, 12) and _has_known_layout(object(), object())
if sys.version_info[:2] == (3, 12):
    _get_variable = _c_function("PyFrame_GetVar", ctypes.py_object, ctypes.py_object, ctypes.py_object)
