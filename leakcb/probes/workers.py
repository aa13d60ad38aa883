"""DataLoader workers, by private memory: their RSS is mostly the parent's pages, and must never be summed."""

from __future__ import annotations

import multiprocessing.process
import sys
from collections import deque

import psutil


def _daemon_children() -> list[int]:
    # Not `active_children()`: that reaps a dead worker before the DataLoader can say why it died.
    children = list(getattr(multiprocessing.process, "_children", ()))
    return [child.pid for child in children if child.daemon and child.pid]


def _read(pid: int) -> tuple[int, int]:
    """Private and anonymous resident bytes."""
    if sys.platform != "linux":
        info = psutil.Process(pid).memory_full_info()
        return info.uss, info.rss
    with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        table = {row[0]: int(row[1]) * 1024 for row in map(bytes.split, file.readlines()[1:])}
    return table[b"Private_Dirty:"], table[b"Anonymous:"]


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
        pids = _daemon_children()
        if not pids and not self._known:
            return {}
        largest = max(self._known, key=self._known.__getitem__, default=None)
        self._turns = deque([pid for pid in pids if pid not in self._turns] + [p for p in self._turns if p in pids])
        self._known = {pid: sizes for pid, sizes in self._known.items() if pid in pids}
        if pids:
            pid = self._turns[0]
            self._turns.rotate(-1)
            try:
                self._known[pid] = _read(pid)
            except (OSError, KeyError, psutil.Error):  # it has just exited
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
