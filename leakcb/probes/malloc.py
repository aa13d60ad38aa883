"""What the C allocator has handed out: glibc's, or a preloaded jemalloc or tcmalloc."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from leakcb.model.gauges import HOST, Readings
from leakcb.model.sizes import MIB

# The mean size of a small Python object, for an interpreter that does not say how much they take.
_PYTHON_BLOCK_BYTES = 64
_STATISTICS_BYTES = 8192


class _MallInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


@functools.cache
def _c_function(name: str) -> Any:
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    if function is not None:
        function.restype = {"mallinfo2": _MallInfo, "fmemopen": ctypes.c_void_p}.get(name, ctypes.c_int)
    return function


def _glibc() -> tuple[int, int | None]:
    info = _c_function("mallinfo2")()
    return info.uordblks + info.hblkhd, info.fordblks


def _jemalloc() -> tuple[int, int | None]:
    mallctl, epoch, live = _c_function("mallctl"), ctypes.c_uint64(1), ctypes.c_size_t()
    size = ctypes.c_size_t(ctypes.sizeof(live))
    # Its statistics stand still until the epoch is written to.
    mallctl(b"epoch", None, None, ctypes.byref(epoch), ctypes.c_size_t(ctypes.sizeof(epoch)))
    mallctl(b"stats.allocated", ctypes.byref(live), ctypes.byref(size), None, ctypes.c_size_t(0))
    return live.value, None


def _tcmalloc() -> tuple[int, int | None]:
    live = ctypes.c_size_t()
    _c_function("MallocExtension_GetNumericProperty")(b"generic.current_allocated_bytes", ctypes.byref(live))
    return live.value, None


@functools.cache
def _reader() -> Callable[[], tuple[int, int | None]] | None:
    """Gives the live bytes, and for glibc the free ones that the heap still holds."""
    readers = {"mallctl": _jemalloc, "MallocExtension_GetNumericProperty": _tcmalloc, "mallinfo2": _glibc}
    # An allocator that is loaded but does not serve malloc has an all but empty heap.
    return next((read for name, read in readers.items() if _c_function(name) and read()[0] >= MIB), None)


def _small_object_bytes() -> int:
    """They live in the interpreter's arenas, which malloc does not see. A float takes 32 bytes, and a dict over 200."""
    if write_statistics := getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None):
        text = ctypes.create_string_buffer(_STATISTICS_BYTES)
        if address := _c_function("fmemopen")(text, ctypes.c_size_t(_STATISTICS_BYTES), b"w"):
            write_statistics(ctypes.c_void_p(address))
            _c_function("fclose")(ctypes.c_void_p(address))
        if found := re.search(rb"bytes in allocated blocks *= *([\d,]+)", text.value):
            return int(found[1].replace(b",", b""))
    return _PYTHON_BLOCK_BYTES * sys.getallocatedblocks()


def live_bytes() -> int:
    """Only where `read_heap` gives a reading."""
    read = _reader()
    assert read is not None
    return read()[0]


def read_heap() -> Readings:
    """Empty under any other allocator. With glibc it takes longer the more holes the heap has."""
    if (read := _reader()) is None:
        return {}
    live, slack = read()
    readings: Readings = {HOST.live_heap: live + _small_object_bytes()}
    return readings if slack is None else {**readings, HOST.slack: slack}


def trim_heap() -> None:
    if trim := _c_function("malloc_trim"):
        trim(0)
