"""DataLoader workers, by private memory: their RSS is mostly the parent's pages, and must never be summed."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing.process
import os
import re
import sys
from collections import deque

import psutil

from leakcb.model.gauges import WORKERS, Readings
from leakcb.probes import macos
from leakcb.probes.missing import MissingReading

# A new worker copies this much of its parent's pages as it starts.
WARM_UP_BYTES = 3 << 20
_LEAST_RISE_BYTES = 1 << 18
_LEAST_READINGS = 3


def daemon_children() -> list[int]:
    # Not `active_children()`: that reaps a dead worker before the DataLoader can say why it died.
    children = list(getattr(multiprocessing.process, "_children", ()))
    return [child.pid for child in children if child.daemon and child.pid]


def anonymous_bytes() -> int:
    """Of all workers, with the pages that they share. It is cheap, and rises when they allocate. 0 off Linux."""
    return sum(map(_anonymous, daemon_children()))


def _anonymous(pid: int) -> int:
    with contextlib.suppress(OSError, ValueError):  # It has just exited, or there is no /proc.
        _, resident, shared = map(int, _read_proc(pid, "statm").split()[:3])
        return (resident - shared) * mmap.PAGESIZE
    return 0


def open_files(pid: int) -> int:
    """0 if it has just exited, or off Linux."""
    with contextlib.suppress(OSError):
        return len(os.listdir(f"/proc/{pid}/fd"))
    return 0


def _read(pid: int) -> int | None:
    """Private bytes; None for a worker that has just exited."""
    try:
        if sys.platform == "linux":
            return _read_smaps(pid)
        if sys.platform == "darwin":
            return macos.footprint(pid).now
        return int(psutil.Process(pid).memory_full_info().uss)
    except (ProcessLookupError, psutil.NoSuchProcess):
        return None
    except (FileNotFoundError, PermissionError, psutil.AccessDenied) as error:
        if _has_exited(pid):
            return None
        raise MissingReading(str(error) or "access is denied") from None


def _read_smaps(pid: int) -> int | None:
    try:
        text = _read_proc(pid, "smaps_rollup")
    except FileNotFoundError:  # old kernels and some sandboxes have only the list of all mappings
        text = _read_proc(pid, "smaps")
    private = sum(map(int, re.findall(rb"\nPrivate_Dirty: *(\d+)", text))) * 1024
    if private or _has_exited(pid):
        return private or None
    raise MissingReading("this kernel does not count private pages")


def _read_proc(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def _has_exited(pid: int) -> bool:
    try:
        # A process gives up its memory a moment before it becomes a zombie.
        return not psutil.Process(pid).memory_info().rss
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


class WorkerProbe:
    """Reads one worker a call, in turn, since each takes milliseconds."""

    def __init__(self) -> None:
        self._known: dict[int, int] = {}
        self._turns: deque[int] = deque()
        self._largest: deque[int] = deque(maxlen=6)
        self._first = self._first_anonymous = 0
        self._readings = 0

    @property
    def is_undecided(self) -> bool:
        """Whether the run's first workers have been read, but too few times to tell whether they grow."""
        return 0 < self._readings < _LEAST_READINGS

    @property
    def rising(self) -> bool:
        """Whether the present workers have grown past their warm-up, and still do."""
        sizes = self._largest
        if len(sizes) < _LEAST_READINGS:
            return False
        return sizes[-1] - self._first >= WARM_UP_BYTES and sizes[-1] - sizes[0] >= _LEAST_RISE_BYTES

    def __call__(self) -> Readings:
        pids = daemon_children()
        if not pids and not self._known:
            return {}
        largest = max(self._known, key=self._known.__getitem__, default=None)
        self._known = {pid: size for pid, size in self._known.items() if pid in pids}
        self._read_next(pids)
        pid = max(self._known, key=self._known.__getitem__, default=0)
        private = self._known.get(pid, 0)
        anonymous = _anonymous(pid)
        if largest not in self._known:
            self._largest.clear()
            self._first = private
            self._first_anonymous = anonymous
        self._largest.append(private)
        self._readings += 1
        mean = sum(self._known.values()) / max(1, len(self._known))
        return {
            WORKERS.private: mean * len(pids),
            WORKERS.largest: private,
            WORKERS.replaced: largest not in self._known,
            WORKERS.pid: pid,
            WORKERS.copied_share: anonymous and 1 - (anonymous - self._first_anonymous) / max(1, private - self._first),
        }

    def _read_next(self, pids: list[int]) -> None:
        """New workers come first."""
        new = [pid for pid in pids if pid not in self._turns]
        self._turns = deque(new + [pid for pid in self._turns if pid in pids])
        if not pids:
            return
        pid = self._turns[0]
        self._turns.rotate(-1)
        if size := _read(pid):
            self._known[pid] = size
        else:
            self._known.pop(pid, None)
