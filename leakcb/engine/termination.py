"""SIGTERM is how a service ends, so it gets its final verdict first. The process then dies or shuts down as it would.

A handler in Python cannot run while the main thread is stuck in a call, as in a collective. So training never has one.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

enders: list[Callable[[], None]] = []
"""Each is called in turn when the signal comes."""


class _Handler:
    """Calls the enders, and then does what the handler before it would have done."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: Any) -> None:
        if signal.getsignal(number) is not self and not callable(self.previous):
            return  # A later handler passes the signal on. It would not have called the default one.
        release()
        try:
            for end in list(enders):
                end()
        finally:
            if callable(self.previous):
                self.previous(number, frame)
            else:
                os.kill(os.getpid(), number)


def catch() -> None:
    """Only where the signal would end the process without its exit handlers, which uvicorn's own does too."""
    if sys.platform != "win32" and _is_main_thread():
        previous = signal.getsignal(signal.SIGTERM)
        module = str(getattr(previous, "__module__", ""))
        if previous == signal.SIG_DFL or module.startswith("uvicorn"):
            signal.signal(signal.SIGTERM, _Handler(previous))


def release() -> None:
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler) and _is_main_thread():
        signal.signal(signal.SIGTERM, handler.previous)


def replaces_default() -> bool:
    """Whether the signal would have killed the process at once, but for the handler."""
    handler = signal.getsignal(signal.SIGTERM)
    return isinstance(handler, _Handler) and not callable(handler.previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=release)
