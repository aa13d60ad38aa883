"""Tells the errors that signal handlers raise from leakcb's own."""

from __future__ import annotations

import signal
import traceback


def pass_on_signals(error: Exception) -> None:
    """A handler runs wherever the main thread happens to be. Its error, as for a dead worker, is the user's to get."""
    try:
        handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
        theirs = any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
    except MemoryError:
        return
    if theirs:
        raise error
