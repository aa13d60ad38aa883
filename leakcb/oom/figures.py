"""How full a memory was when an allocation failed.

By the time leakcb hears of the error, the unwinding stack has freed the step's temporaries. The error's own text is
the only account of that moment, so the gauges are used just for what it leaves out.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from leakcb.model.gauges import HOST, Memory, Readings

_SIZE = r"([\d.]+) ?(bytes|[KMGTPE]i?B)"
_PATTERNS = {
    "asked": rf"(?:[Tt]ried to allocate|Unable to allocate|buffer size:|Requested +:) {_SIZE}",
    "total": rf"(?:total capa[a-z]+ of|Device limit +:|max allowed:) {_SIZE}",
    "free": rf"of which {_SIZE} is free|according to CUDA\): {_SIZE}",
    "allowed": rf"{_SIZE} allowed;",
    "allocated": rf"{_SIZE} is allocated by PyTorch|(?:Currently allocated +:|MPS allocated:) {_SIZE}",
    "cached": rf"{_SIZE} is reserved by PyTorch but unallocated",
    "process": rf"this process has {_SIZE} memory in use",
    "driver": rf"other allocations: {_SIZE}",
}


@dataclass(frozen=True)
class Figures:
    """In bytes. `allocated`, `cached`, `outside` and `free` add up to `total`, which is 0 if it is unknown."""

    asked: int
    allocated: int
    cached: int = 0
    outside: int = 0
    free: int = 0
    total: int = 0
    reusable: int = 0
    """The part of the cache that any allocation may use."""
    allowed: int = 0
    """What the process has limited itself to, if it has."""
    others: int | None = None
    """What other processes hold, where that can be told from this one's own context and libraries."""
    driver: int = 0
    """What the driver of MPS holds outside the allocator."""

    @property
    def capacity(self) -> int:
        """The most that tensors could have taken."""
        room = self.allocated + self.cached + self.free
        return min(room, self.allowed or room)

    @property
    def unreserved(self) -> int:
        """What the allocator could still have taken from the system."""
        return max(0, self.capacity - self.allocated - self.cached)


def at_failure(error: BaseException, memory: Memory, readings: Readings, found: int) -> Figures:
    """`found` is the size of the tensors and arrays that are still alive in the memory."""
    told = _told(str(error))
    if memory.is_device:
        return _on_device(told, memory, readings, found)
    if memory == HOST and readings.get(HOST.limit):
        return _on_host(told.get("asked", 0), readings, found)
    return Figures(asked=told.get("asked", 0), allocated=found)


def asked_for(error: BaseException) -> int:
    """The bytes that could not be allocated; 0 if the error does not say."""
    return _told(str(error)).get("asked", 0)


def _on_device(told: dict[str, int], memory: Memory, readings: Readings, found: int) -> Figures:
    allocated = told.get("allocated", round(readings.get(memory.allocated, found)))
    cached = told.get("cached", max(0, round(readings.get(memory.reserved, 0)) - allocated))
    total = told.get("total", round(readings.get(memory.limit, 0)))
    driver = told.get("driver", 0)
    reserved = allocated + cached
    free = max(0, total - reserved - driver)
    if "free" in told:
        free = min(free, told["free"])
    elif "driver" not in told:
        room = readings.get(memory.free, free) + readings.get(memory.used, 0)
        free = min(free, max(0, round(room - reserved)))
    others = None
    # Where the driver's list of processes lacks this one, as in many containers, the text gives no figure for it.
    # WSL gives an absurd one for every process.
    if max(1, allocated) <= told.get("process", 0) <= total:
        others = max(0, total - free - told["process"])
    return Figures(
        asked=told.get("asked", 0),
        allocated=allocated,
        cached=cached,
        outside=max(0, total - reserved - free),
        free=free,
        total=total,
        reusable=max(0, cached - round(readings.get(memory.pools, 0))),
        allowed=told.get("allowed", 0),
        others=others,
        driver=driver,
    )


def _on_host(asked: int, readings: Readings, found: int) -> Figures:
    total = round(readings[HOST.limit])
    free = round(readings.get(HOST.free, 0))
    limits_address_space = readings.get(HOST.limits_address_space)
    # The request did not fit then. If it would now, temporaries of at least the difference have been freed since.
    gone = max(0, free - asked) if limits_address_space and asked else 0
    allocated = min(found + gone, total)
    free = min(free - gone, total - allocated)
    cached = min(round(readings.get(HOST.slack, 0)), total - allocated - free)
    outside = total - allocated - cached - free
    others = 0
    if not limits_address_space:
        others = min(outside, max(0, total - free - round(readings.get(HOST.used, 0))))
    return Figures(
        asked, allocated, cached=cached, outside=outside, free=free, total=total, reusable=cached, others=others
    )


def _told(text: str) -> dict[str, int]:
    """The sizes that the error's text gives."""
    sizes = {}
    for name, pattern in _PATTERNS.items():
        if match := re.search(pattern, text):
            number, unit = filter(None, match.groups())
            # MPS writes GB for GiB.
            sizes[name] = round(float(number) * 1024 ** "bKMGTPE".index(unit[0]))
    return sizes
