"""Answers the launcher's questions from a thread, which leaves the script's signals and system calls alone.

While one long call holds the GIL that thread cannot answer. The launcher then sends it SIGURG, and faulthandler
dumps the stacks. That is safe just then: the call's thread changes no frame before it has handed over the GIL.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import functools
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from leakcb.engine import termination
from leakcb.launcher.settings import ASK_STACKS, ASK_VERDICT, SOCKET_NAME, dump_path
from leakcb.support import frames, signals, threads

_DEEPEST = 100


class LauncherConnection:
    """This process's connection to the launcher."""

    def __init__(self, scratch: str, state: Callable[[], dict[str, Any]]) -> None:
        self._scratch = scratch
        self._state = state
        self._socket: socket.socket | None = None
        self._dump: int | None = None
        if sys.platform != "win32" and scratch:
            self._open(forked=False)
            os.register_at_fork(after_in_child=self._drop)
            atexit.register(self.tell, left=True)

    def open_after_fork(self) -> None:
        from multiprocessing.util import Finalize

        if self._socket is None:
            self._open(forked=True)
            # Such a process runs no atexit functions.
            Finalize(None, self.tell, kwargs={"left": True}, exitpriority=-100)

    def tell(self, **news: Any) -> None:
        if self._socket is not None:
            line = json.dumps({**self._state(), **news}).encode() + b"\n"
            with self._sending, signals.suppress(OSError):
                self._socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))

    def _open(self, *, forked: bool) -> None:
        self._sending = _thread.allocate_lock()
        self._main = _thread.get_ident()
        try:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(None)
            self._socket.connect(os.path.join(self._scratch, SOCKET_NAME))
            if _is_unhandled(signal.SIGURG):
                self._dump = os.open(dump_path(self._scratch, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                faulthandler.register(signal.SIGURG, self._dump, all_threads=True)
            rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
            ranks = os.environ.get("WORLD_SIZE")
            self.tell(pid=os.getpid(), parent=os.getppid(), forked=forked, launched_as=[rank, ranks])
            _load_unwinder()
            ready = _thread.allocate_lock()
            ready.acquire()
            threads.start(functools.partial(self._serve, self._socket, ready.release))
            ready.acquire(timeout=1)  # The script's first statement may be the one that keeps the GIL.
        except (OSError, RuntimeError) as error:  # The launcher has gone, or there is no room for a thread.
            self._drop()
            signals.pass_on_signals(error)

    def _drop(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.close()
        if self._dump is not None and _is_unhandled(signal.SIGURG):
            faulthandler.unregister(signal.SIGURG)
            with contextlib.suppress(OSError):
                os.close(self._dump)
        self._socket = self._dump = None

    def _serve(self, connection: socket.socket, ready: Callable[[], None]) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGURG})
        self.tell(thread=self._dumping_thread())
        ready()
        with contextlib.suppress(OSError, MemoryError):
            while question := connection.recv(1):
                if question == ASK_VERDICT:
                    self._give_verdict()
                stacks = self._stacks() if question == ASK_STACKS else None
                self.tell(answer=True, thread=self._dumping_thread(), stacks=stacks)

    def _give_verdict(self) -> None:
        """A job that handles SIGTERM decides for itself when it ends."""
        if _is_unhandled(signal.SIGTERM) and self._state().get("serving"):
            self.tell(concluding=True)
            termination.end_services()

    def _dumping_thread(self) -> int | None:
        """None if the script has taken the signal for itself."""
        dumps = self._dump is not None and _is_unhandled(signal.SIGURG)
        return _thread.get_native_id() if dumps else None

    def _stacks(self) -> list[list[tuple[str, int]]]:
        """In faulthandler's order: the main thread last, and the innermost call first."""
        lines = frames.other_threads_lines()
        return [lines[thread][::-1][:_DEEPEST] for thread in sorted(lines, key=self._main.__eq__)]


def _is_unhandled(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_DFL


def _load_unwinder() -> None:
    """glibc loads it when a thread first exits, and aborts the process if there is no memory for that by then."""
    with contextlib.suppress(ImportError, OSError):
        import _ctypes

        _ctypes.dlopen("libgcc_s.so.1")
