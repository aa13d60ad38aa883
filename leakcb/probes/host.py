"""This process's host memory."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

# The mean size of a small Python object; these live in the interpreter's arenas, which malloc does not see.
_PYTHON_BLOCK_BYTES = 64


class Resident:
    """Anonymous resident memory, which is what the kernel kills for, apart from mapped files, which it can drop."""

    def __init__(self) -> None:
        self._statm: int | None = None
        self._peak = self._spike = 0

    def __call__(self) -> dict[str, float]:
        if sys.platform != "linux":
            import psutil

            return {"host/used": psutil.Process().memory_info().rss}
        import resource

        if self._statm is None:
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, self._statm)
            self._close.atexit = False  # the last reading is taken at exit
        _, resident, shared, _, _, data, _ = (int(n) * mmap.PAGESIZE for n in os.pread(self._statm, 128, 0).split())
        # A step's peak is above what it leaves behind. The first high-water mark may date from loading, so it is not
        # counted.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if peak > self._peak:
            self._peak, self._spike = peak, max(0, peak - resident) if self._peak else 0
        return {
            "host/used": resident - shared,
            "host/mapped_files": shared,
            "host/address_space": data,
            "host/spike": self._spike,
        }

    def close(self) -> None:
        if self._statm is not None:
            self._statm = None
            self._close()


class _MallInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


@functools.cache
def _glibc(name: str) -> Any:
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    if function is not None and name == "mallinfo2":
        function.restype = _MallInfo
    return function


def malloc_bytes() -> int:
    """Bytes that malloc has handed out; 0 without glibc 2.33."""
    info = _glibc("mallinfo2")() if _glibc("mallinfo2") else _MallInfo()
    return int(info.uordblks + info.hblkhd)


def read_heap() -> dict[str, float]:
    """Live bytes, and the free ones that the heap still holds. Takes longer the more holes the heap has."""
    info = _glibc("mallinfo2")() if _glibc("mallinfo2") else _MallInfo()
    live = info.uordblks + info.hblkhd
    # With jemalloc or tcmalloc preloaded, glibc's heap is all but empty and says nothing.
    if live < 1 << 20:
        return {}
    return {"host/live_heap": live + _PYTHON_BLOCK_BYTES * sys.getallocatedblocks(), "host/slack": info.fordblks}


def trim_heap() -> None:
    if trim := _glibc("malloc_trim"):
        trim(0)
