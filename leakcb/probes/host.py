"""This process's host memory."""

from __future__ import annotations

import mmap
import os
import re
import sys
import weakref
from pathlib import Path

from leakcb.model.gauges import HOST, Readings
from leakcb.probes import macos
from leakcb.support.descriptors import KeptDescriptor


class Resident:
    """The memory that the kernel kills for: anonymous and pinned pages, but not mapped files, which it can drop."""

    def __init__(self) -> None:
        self._statm: int | None = None
        self._close: weakref.finalize[..., Resident]
        self._pinned = self._pinned_as_shared = 0
        self._inherited_mark: int | None = None

    def __call__(self, pinned: int = 0, *, high_water: bool = True) -> Readings:
        """`pinned` is the size of CUDA's pinned host memory. The first `high_water` costs more than all the rest."""
        if sys.platform == "darwin":
            now, highest = macos.footprint(os.getpid())
            return {HOST.used: now, HOST.high_water: highest}
        if sys.platform != "linux":
            import psutil

            return {HOST.used: psutil.Process().memory_info().rss}
        if self._statm is None or not self._close.alive:  # a collection closes it just before the last reading
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
            self._close = weakref.finalize(self, KeptDescriptor(self._statm).close)
            self._close.atexit = False  # the last reading is taken at exit
        _, resident, shared, _, _, data, _ = (int(n) * mmap.PAGESIZE for n in os.pread(self._statm, 128, 0).split())
        if pinned != self._pinned:
            # The driver's pinned pages count as shared. Those that torch registers itself are anonymous already.
            self._pinned = pinned
            self._pinned_as_shared = min(pinned, _status_bytes(b"RssShmem", shared))
        droppable = shared - self._pinned_as_shared
        readings: Readings = {HOST.used: resident - droppable, HOST.mapped_files: droppable, HOST.address_space: data}
        if high_water:
            readings[HOST.high_water] = self._high_water()
        return readings

    def _high_water(self) -> int:
        """`getrusage` is cheap, but starts at the parent process's peak. Until that is passed, /proc is read."""
        import resource

        mark = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self._inherited_mark in (None, mark):
            own = _status_bytes(b"VmHWM", mark)
            self._inherited_mark = mark if own < mark else 0
            return own
        return mark

    def close(self) -> None:
        if self._statm is not None:
            self._statm = None
            self._close()


def _status_bytes(field: bytes, default: int) -> int:
    found = re.search(field + rb":\s*(\d+)", Path("/proc/self/status").read_bytes())
    return int(found[1]) * 1024 if found else default
