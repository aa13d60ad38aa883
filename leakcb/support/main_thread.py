"""Keeps the main thread still while another thread inspects its objects.

An inspection refers to what it reads. Code that ran beside it would find that `del` frees nothing, and that NumPy
refuses to resize an array.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import os
import sys
import threading
import time
from collections.abc import Iterator

from leakcb.support import frames, threads

# The main thread may have stopped with a lock that the inspection needs, so it never waits longer than this.
_LONGEST_WAIT_SECONDS = 5.0
# A main thread that has worked this long without coming to the gate is inside one long call.
_LONG_CALL_SECONDS = 0.0005
_ARRIVAL_SECONDS, _POLL_SECONDS = 0.5, 0.0001
_TRIES, _RETRY_SECONDS = 20, 0.0005

_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


class _Gate:
    """A lock that the interpreter makes the main thread pass through, between two of its instructions.

    All of the passing is in C, so no debugger or compiler sees it, and the errors of signal handlers get through.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._expected: list[bool] = []
        # Each `next(passes)` notes the arrival, takes the lock, lets it go again, and gives False.
        arrivals = iter(self._expected.clear, True)
        entries = iter(functools.partial(self.lock.acquire, timeout=_LONGEST_WAIT_SECONDS), None)
        # After a timeout there is nothing to release.
        exits = {True: self.lock.release, False: bool}
        leavings = map(operator.methodcaller("__call__"), map(exits.get, entries))
        passes = map(operator.not_, zip(arrivals, leavings, strict=False))
        # The interpreter calls `PyObject_IsTrue` on this, and takes false for success.
        self._passage = type("Passage", (), {"__bool__": staticmethod(functools.partial(next, passes))})()

    def summon(self) -> None:
        """Return once the main thread is at the gate, or is in a call on whose return it will be."""
        if not self._expected:
            self._expected.append(True)
            if _add_pending_call(ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p), self._passage):
                self._expected.clear()  # The interpreter's queue is full.
        # A thread that has only been waiting for the GIL runs on to its next call or loop before it looks at the queue.
        main = threading.main_thread().native_id
        if sys.platform != "linux" or main is None:
            time.sleep(sys.getswitchinterval())
            return
        worked, deadline = threads.cpu_seconds(main), time.monotonic() + _ARRIVAL_SECONDS
        while self._expected and threads.is_runnable(os.getpid(), main) and time.monotonic() < deadline:
            if threads.cpu_seconds(main) > worked + _LONG_CALL_SECONDS:
                return
            time.sleep(_POLL_SECONDS)


_gate = _Gate()
# The interpreter's queue takes no reference, and may still run while this module is being taken apart.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_gate))


@contextlib.contextmanager
def held() -> Iterator[None]:
    """The main thread runs no Python inside this. On the main thread itself it does nothing."""
    if threads.is_main():
        yield
        return
    for tries_left in reversed(range(_TRIES)):
        with _gate.lock:
            _gate.summon()
            if not tries_left or not _is_printing():
                yield
                return
        time.sleep(_RETRY_SECONDS)


def _is_printing() -> bool:
    """Stopped there, the main thread would keep a lock that leakcb's own messages need."""
    modules = frames.running_modules(threading.main_thread().ident)
    return "logging" in modules or any(name.startswith("tqdm.") for name in modules[-1:])


def _after_fork() -> None:
    """The thread that held the gate does not exist in the child."""
    _gate.lock._at_fork_reinit()  # type: ignore[attr-defined]


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
