"""Tells the errors that signal handlers raise from leakcb's own.

A handler runs wherever the main thread happens to be, also inside leakcb. What it raises, say on pre-emption or when a
DataLoader worker dies, is meant for the user's code. So whatever catches errors calls `pass_on_signals` first.
"""

from __future__ import annotations

import functools
import itertools
import signal
import threading
from types import CodeType, FunctionType, MethodType

from leakcb.support import frames, user_code

_MOST_WRAPPERS = 8


def pass_on_signals(error: Exception) -> None:
    """Raise `error` again if it came from a signal handler."""
    try:
        if _is_from_handler(error):
            raise error
    finally:
        del error  # The traceback holds this frame, and a cycle would keep the user's variables alive.


class suppress:
    """Like `contextlib.suppress`, but lets the errors of signal handlers through."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, self._kinds) and not _is_from_handler(error)


def _is_from_handler(error: BaseException) -> bool:
    if threading.get_ident() != threading.main_thread().ident:
        return False
    try:
        installed = {id(_code(signal.getsignal(number))) for number in signal.valid_signals()}
        # A handler may have uninstalled itself, so one is also known by its arguments.
        return any(
            id(code) in installed or _has_handlers_arguments(code, arguments)
            for code, arguments in frames.traceback_arguments(error)
        )
    except MemoryError:
        return False


def _code(handler: object) -> object:
    """The code that runs when a function, method, partial or callable object is called."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(handler, FunctionType):
            return handler.__code__
        if isinstance(handler, MethodType):
            handler = handler.__func__
        elif isinstance(handler, functools.partial):
            handler = handler.func
        elif callable(handler):
            handler = type(handler).__call__
    return None


def _has_handlers_arguments(code: CodeType, arguments: list[object]) -> bool:
    """Python passes a handler the signal's number and the interrupted frame."""
    if any(argument is frames.CALLER for argument in arguments):
        return not user_code.is_own_file(code.co_filename)
    # The user's handler may have deleted its arguments, or walked up the stack with the second one.
    if not user_code.is_user_file(code.co_filename):
        return False
    walks_stack = "f_back" in code.co_names
    for number, frame in itertools.pairwise(arguments):
        is_signal = type(number) is int and 0 < number < signal.NSIG
        is_outer_frame = walks_stack and (frame is None or frames.code_of(frame) is not None)
        if (is_signal or number is frames.UNBOUND) and (is_outer_frame or frame is frames.UNBOUND):
            return True
    return False
