"""Makes the launcher transparent to signals: the script gets each once, and the launcher ends as the script did."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

# Each of these, and each real-time signal, would otherwise end the launcher and the script with it.
_FORWARDED = "SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2 SIGALRM SIGVTALRM SIGPROF SIGXCPU SIGABRT SIGPWR"
_PR_SET_PDEATHSIG = 1
# A signal that was sent to the whole group reaches the idle witness process within this time.
_WITNESS_SECONDS = 0.1


class SignalForwarder:
    """Passes on what was sent to the launcher alone.

    A terminal or a scheduler signals the whole group, and a second Ctrl-C would cut the script's clean-up short. No
    call tells the two cases apart, so an idle process stands in the group: if it died too, the script has the signal.
    """

    def __enter__(self) -> SignalForwarder:
        self._received: deque[int] = deque()
        self._witness = _start_witness()
        numbers = [getattr(signal, name) for name in _FORWARDED.split() if hasattr(signal, name)]
        if sys.platform == "linux":
            numbers += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
        # What nohup ignores, the script must inherit as ignored.
        self._before = {n: signal.signal(n, self._receive) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self._witness:
            self._witness.communicate()

    def forward(self, child: subprocess.Popen[bytes], *, before_sigterm: Callable[[], None]) -> None:
        if not self._received:
            return
        shared = False
        if self._witness:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shared = self._witness.wait(_WITNESS_SECONDS) < 0
        received = [self._received.popleft() for _ in range(len(self._received))]
        if shared and self._witness:
            self._witness.communicate()
            self._witness = _start_witness()
        with contextlib.suppress(ProcessLookupError):
            if not shared or os.getpgid(child.pid) != os.getpgrp():
                for number in received:
                    if number == signal.SIGTERM:
                        before_sigterm()
                    child.send_signal(number)

    def _receive(self, number: int, _: Any) -> None:
        self._received.append(number)


def _start_witness() -> subprocess.Popen[bytes] | None:
    try:
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, preexec_fn=_dump_no_core)
    except OSError:
        return None


def _dump_no_core() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def die_with_parent() -> Callable[[], object] | None:
    """SIGKILL cannot be passed on, so ask the kernel to kill the script when the launcher dies."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def end_like(code: int) -> int:
    """Return the script's exit code, or die of the signal that killed it. `code` is a `Popen.returncode`."""
    if code >= 0:
        return code
    _dump_no_core()  # The launcher's core file would replace the script's.
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
    return 128 - code  # A container's first process cannot kill itself, so it exits with the shell's code.
