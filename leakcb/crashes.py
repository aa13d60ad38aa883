"""Hears of uncaught errors where no `with` block or Trainer hook would: through `sys.excepthook` and IPython."""

from __future__ import annotations

import contextlib
import sys
import weakref
from types import TracebackType
from typing import Any, Protocol


class Listener(Protocol):
    def _fail(self, error: BaseException) -> None: ...


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_previous: Any = None
_shell: Any = None


def listen(listener: Listener) -> None:
    """One hook serves all listeners, so a notebook cell that is run twice leaves no second one."""
    global _previous, _shell
    _listeners.add(listener)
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
    _listeners.discard(listener)
    if _listeners:
        return
    if sys.excepthook is _excepthook:  # otherwise someone has chained to it, and it must stay
        sys.excepthook, _previous = _previous, None
    if _shell is not None:
        with contextlib.suppress(ValueError):
            _shell.events.unregister("post_run_cell", _after_cell)
        _shell = None


def _notify(error: BaseException) -> None:
    for listener in list(_listeners):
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
