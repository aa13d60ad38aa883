"""DataLoader workers, by private memory: their RSS is mostly the parent's pages, and must never be summed."""

from __future__ import annotations

import multiprocessing.process
import re
import sys
from collections import deque

import psutil

from leakcb.probes import macos
from leakcb.probes.missing import MissingReading

_PRIVATE, _ANONYMOUS = re.compile(rb"\nPrivate_Dirty: *(\d+)"), re.compile(rb"\nAnonymous: *(\d+)")


def daemon_children() -> list[int]:
    # Not `active_children()`: that reaps a dead worker before the DataLoader can say why it died.
    children = list(getattr(multiprocessing.process, "_children", ()))
    return [child.pid for child in children if child.daemon and child.pid]


def _read(pid: int) -> tuple[int, int] | None:
    """Private and anonymous resident bytes; None for a worker that has just exited."""
    try:
        if sys.platform == "linux":
            return _read_smaps(pid)
        if sys.platform == "darwin":
            footprint = macos.footprint(pid).now
            return footprint, footprint
        info = psutil.Process(pid).memory_full_info()
        return info.uss, info.rss
    except (ProcessLookupError, psutil.NoSuchProcess):
        return None
    except (FileNotFoundError, PermissionError, psutil.AccessDenied) as error:
        if _has_exited(pid):
            return None
        raise MissingReading(str(error) or "access is denied") from None


def _read_smaps(pid: int) -> tuple[int, int] | None:
    try:
        text = _read_proc(pid, "smaps_rollup")
    except FileNotFoundError:  # old kernels and some sandboxes have only the list of all mappings
        text = _read_proc(pid, "smaps")
    private, anonymous = (sum(map(int, pattern.findall(text))) * 1024 for pattern in (_PRIVATE, _ANONYMOUS))
    if private or _has_exited(pid):
        return (private, anonymous) if private else None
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


class Workers:
    """Reads one worker a call, in turn, since each takes milliseconds."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, int]] = {}
        self._turns: deque[int] = deque()
        self._largest: deque[int] = deque(maxlen=6)
        self._first = 0

    @property
    def rising(self) -> bool:
        """Whether the present workers have grown past their warm-up, and still do."""
        sizes = self._largest
        return len(sizes) > 2 and sizes[-1] - self._first >= 3 << 20 and sizes[-1] - sizes[0] >= 1 << 18

    def __call__(self) -> dict[str, float]:
        pids = daemon_children()
        if not pids and not self._known:
            return {}
        largest = max(self._known, key=self._known.__getitem__, default=None)
        self._turns = deque([pid for pid in pids if pid not in self._turns] + [p for p in self._turns if p in pids])
        self._known = {pid: sizes for pid, sizes in self._known.items() if pid in pids}
        if pids:
            pid = self._turns[0]
            self._turns.rotate(-1)
            if sizes := _read(pid):
                self._known[pid] = sizes
            else:
                self._known.pop(pid, None)
        private, resident = max(self._known.values(), default=(0, 0))
        if largest not in self._known:
            self._largest.clear()
            self._first = private
        self._largest.append(private)
        mean = sum(sizes[0] for sizes in self._known.values()) / max(1, len(self._known))
        return {
            "workers/private": mean * len(pids),
            "workers/largest": private,
            "workers/resident": resident,
            "workers/replaced": largest not in self._known,
        }
