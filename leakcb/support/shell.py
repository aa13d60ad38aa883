"""What IPython and the interpreter keep on the user's behalf. Nothing here imports IPython."""

from __future__ import annotations

import re
import sys
from types import TracebackType
from typing import Any

_LAST_ERROR = ("last_exc", "last_value", "last_traceback", "last_type")
_FORMATTERS = ("InteractiveTB", "SyntaxTB")
_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
# An error's causes and contexts are followed this far.
_MOST_ERRORS = 16


def current() -> Any:
    """The running IPython shell, or None."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None


def cell_number(file: str) -> int | None:
    """The number of the cell whose code has this file name."""
    names = getattr(getattr(current(), "compile", None), "_filename_map", {})
    number = names.get(file)
    return number if type(number) is int else None


def stored_errors() -> list[BaseException]:
    """The errors that have ended a cell or a statement and are still kept, with their causes."""
    shell = current()
    kept = [vars(sys).get(name) for name in _LAST_ERROR]
    kept += [getattr(getattr(shell, "last_execution_result", None), "error_in_exec", None)]
    kept += [getattr(getattr(shell, name, None), "tb", None) for name in _FORMATTERS]
    errors: dict[int, BaseException] = {}
    for each in kept:
        error = BaseException().with_traceback(each) if type(each) is TracebackType else each
        if isinstance(error, BaseException) and id(error.__traceback__) not in errors and len(errors) < _MOST_ERRORS:
            errors[id(error.__traceback__)] = error
            kept += [error.__cause__, error.__context__]
    return list(errors.values())


def history_names() -> list[str]:
    """The variables in which the shell keeps the values of cells. One that the user has assigned to is theirs."""
    if (shell := current()) is None:
        return []
    space, hidden = shell.user_ns, shell.user_ns_hidden
    own = [name for name, value in list(hidden.items()) if name in space and space[name] is value]
    return [name for name in own if name in ("Out", "_oh") or _OUTPUT_NAME.fullmatch(name)]


def forget_errors() -> None:
    """Drop each copy of the last traceback. An exception in a variable of the user's stays whole."""
    for name in _LAST_ERROR:
        vars(sys).pop(name, None)
    shell = current()
    for name in _FORMATTERS:
        for attribute in ("tb", "last_syntax_error"):
            if getattr(getattr(shell, name, None), attribute, None) is not None:
                setattr(getattr(shell, name), attribute, None)
    if result := getattr(shell, "last_execution_result", None):
        result.error_in_exec = result.error_before_exec = None


def outputs() -> dict[int, object]:
    """The values of earlier cells, by the cell's number."""
    return dict(current().history_manager.output_hist)


def forget_output(number: int) -> None:
    """Drop the shell's references to a cell's value. A variable that the user has assigned to is left."""
    shell = current()
    value = shell.history_manager.output_hist.pop(number)
    own = history_names()
    for name, kept in list(shell.user_ns_hidden.items()):
        if kept is not value or not _OUTPUT_NAME.fullmatch(name):
            continue
        spaces = [shell.user_ns_hidden, shell.user_ns] if name in own else [shell.user_ns_hidden]
        for space in spaces:
            if name.strip("_"):
                del space[name]
            else:  # The shell expects `_`, `__` and `___` to exist.
                space[name] = ""
    for name in ("_", "__", "___"):
        if getattr(shell.displayhook, name, None) is value:
            setattr(shell.displayhook, name, "")
    if (result := shell.last_execution_result) and result.result is value:
        result.result = None
