"""A process's physical footprint on macOS, which unlike RSS includes compressed pages and needs no privileges."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
from typing import Any, NamedTuple

from leakcb.probes.missing import MissingReading

_RUSAGE_INFO_V4 = 4
# Positions in rusage_info_v4, counted in 64-bit words. Its first two words are a UUID.
_WORDS, _FOOTPRINT, _LIFETIME_MAX_FOOTPRINT = 37, 9, 30


class Footprint(NamedTuple):
    """In bytes."""

    now: int
    highest: int


@functools.cache
def _proc_pid_rusage() -> Any:
    try:
        return ctypes.CDLL("/usr/lib/libproc.dylib", use_errno=True).proc_pid_rusage
    except (OSError, AttributeError) as error:
        raise MissingReading(f"libproc cannot be loaded: {error}") from None


def footprint(pid: int) -> Footprint:
    """Raises `ProcessLookupError` for a process that has exited."""
    words = (ctypes.c_uint64 * _WORDS)()
    if _proc_pid_rusage()(pid, _RUSAGE_INFO_V4, ctypes.byref(words)):
        code = ctypes.get_errno()
        if code == errno.ESRCH:
            raise ProcessLookupError(code, os.strerror(code))
        raise MissingReading(f"proc_pid_rusage failed: {os.strerror(code)}")
    return Footprint(words[_FOOTPRINT], words[_LIFETIME_MAX_FOOTPRINT])
