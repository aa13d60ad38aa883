"""Measures how much of an array has not been written to yet, and so takes no resident memory."""

from __future__ import annotations

import bisect
import ctypes
import functools
import mmap
import sys

from leakcb.support.signals import pass_on_signals

MIN_BYTES = 64 * 1024
"""Smaller blocks mostly reuse pages that are resident already, and are not worth a system call."""

# Asking about this many pages (1 GiB of 4 KiB pages) takes about a millisecond, so larger blocks are sampled.
_MAX_PAGES = 262_144
_SAMPLE_WINDOWS = 1024
# The lowest bit of each byte that mincore returns says whether the page is resident.
_LOWEST_BIT = bytes(byte & 1 for byte in range(256))


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Made once: it is in a cycle with its functions, so each copy would be garbage that could pass for the user's."""
    # A PyDLL keeps the GIL, so no other thread changes the heap during the call.
    return ctypes.PyDLL(None)  # type: ignore[arg-type]


class Pages:
    """Reads the process's memory map once, so make a new one for each walk."""

    def untouched_bytes(self, address: int, size: int, *, borrowed: bool) -> int:
        """The bytes in the block's whole pages that are not resident; 0 unless it is in private anonymous memory.

        `borrowed` says that neither torch nor NumPy is known to have allocated the block, so it may be a file's.
        """
        if size < MIN_BYTES or sys.platform not in ("linux", "darwin"):
            return 0
        if borrowed and not self._anonymous(address):
            return 0
        first = -(-address // mmap.PAGESIZE)  # This rounds up.
        count = (address + size) // mmap.PAGESIZE - first
        windows = 1 if count <= _MAX_PAGES else _SAMPLE_WINDOWS
        length = min(count, _MAX_PAGES) // windows
        flags = ctypes.create_string_buffer(length)
        absent = 0
        for window in range(windows):
            start = (first + window * count // windows) * mmap.PAGESIZE
            if _libc().mincore(ctypes.c_void_p(start), ctypes.c_size_t(length * mmap.PAGESIZE), flags):
                return 0
            absent += flags.raw.translate(_LOWEST_BIT).count(0)
        return absent * count // max(1, windows * length) * mmap.PAGESIZE

    def _anonymous(self, address: int) -> bool:
        index = bisect.bisect_right(self._anonymous_ranges, address, key=lambda span: span[0])
        return index > 0 and address < self._anonymous_ranges[index - 1][1]

    @functools.cached_property
    def _anonymous_ranges(self) -> list[list[int]]:
        """The start and end of each private mapping without a file. Empty on macOS, which has no such list."""
        try:
            with open("/proc/self/maps", "rb") as lines:
                rows = [line.split(None, 5) for line in lines]
        except OSError as error:
            pass_on_signals(error)
            return []
        private = (span for span, mode, _, _, inode, *_ in rows if mode.endswith(b"p") and inode == b"0")
        return [[int(end, 16) for end in span.split(b"-")] for span in private]
