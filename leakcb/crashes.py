"""Hears of uncaught errors where no `with` block or Trainer hook would: through `sys.excepthook` and IPython."""

from __future__ import annotations

import contextlib
import mmap
import sys
import weakref
from types import TracebackType
from typing import Any, Protocol

_RESERVE_BYTES = 16 << 20


class Listener(Protocol):
    def _is_watching(self) -> bool: ...

    def _fail(self, error: BaseException) -> None: ...


# The latest comes last.
_listeners: weakref.WeakKeyDictionary[Listener, None] = weakref.WeakKeyDictionary()
_reserve: mmap.mmap | None = None
_previous: Any = None
_shell: Any = None


def listen(listener: Listener) -> None:
    """One hook serves all listeners, so a notebook cell that is run twice leaves no second one."""
    global _previous, _shell, _reserve
    _listeners.pop(listener, None)
    _listeners[listener] = None
    if _reserve is None:
        with contextlib.suppress(OSError):
            _reserve = mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    if shell is not None:
        if shell is not _shell:
            shell.events.register("post_run_cell", _after_cell)
            _shell = shell
    elif _previous is None:
        _previous, sys.excepthook = sys.excepthook, _excepthook


def forget(listener: Listener) -> None:
    global _previous, _shell
    _listeners.pop(listener, None)
    if _listeners:
        return
    release_reserve()
    if sys.excepthook is _excepthook:  # otherwise someone has chained to it, and it must stay
        sys.excepthook, _previous = _previous, None
    if _shell is not None:
        with contextlib.suppress(ValueError):
            _shell.events.unregister("post_run_cell", _after_cell)
        _shell = None


def release_reserve() -> None:
    """Address space that is never touched, kept so that an error can be explained when there is no other."""
    global _reserve
    _reserve = None


def _notify(error: BaseException) -> None:
    release_reserve()
    everyone = list(_listeners)
    for listener in [each for each in everyone if each._is_watching()] or everyone[-1:]:
        listener._fail(error)


def _excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    previous = _previous or sys.__excepthook__
    try:
        _notify(error)
    finally:
        previous(kind, error, trace)


def _after_cell(result: Any) -> None:
    if error := getattr(result, "error_in_exec", None):
        _notify(error)
