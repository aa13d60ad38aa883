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
    def shortfall(self) -> int:
        """The least that would have had to go for this one allocation to succeed."""
        spare = self.capacity - self.allocated - self.cached
        return max(0, self.asked - max(0, spare))


def at_failure(error: BaseException, memory: Memory, readings: Readings, found: int) -> Figures:
    """`found` is the size of the tensors and arrays that are still alive in the memory."""
    told = _told(str(error))
    asked = told.get("asked", 0)
    if not memory.is_device:
        return _on_host(asked, memory, readings, found)
    allocated = told.get("allocated", round(readings.get(memory.allocated, found)))
    cached = told.get("cached", max(0, round(readings.get(memory.reserved, 0)) - allocated))
    total = told.get("total", round(readings.get(memory.limit, 0)))
    left = max(0, total - allocated - cached - told.get("driver", 0))
    untouched = readings.get(memory.free, left) + readings.get(memory.used, 0) - allocated - cached
    free = min(left, told.get("free", left if "driver" in told else max(0, round(untouched))))
    outside = max(0, total - allocated - cached - free)
    # Where the driver's list of processes lacks this one, as in many containers, the text gives no figure for it.
    others = max(0, total - free - told["process"]) if told.get("process", 0) >= max(1, allocated) else None
    reusable = max(0, cached - round(readings.get(memory.pools, 0)))
    allowed, driver = told.get("allowed", 0), told.get("driver", 0)
    return Figures(asked, allocated, cached, outside, free, total, reusable, allowed, others, driver)


def _on_host(asked: int, memory: Memory, readings: Readings, found: int) -> Figures:
    total, free = round(readings.get(memory.limit, 0)), round(readings.get(memory.free, 0))
    if memory != HOST or not total:
        return Figures(asked, found)
    by_address = bool(readings.get(HOST.limits_address_space))
    # The request did not fit then. If it would now, temporaries of at least the difference have been freed since.
    gone = max(0, free - asked) if by_address and asked else 0
    allocated, free = min(found + gone, total), free - gone
    free = min(free, total - allocated)
    cached = min(round(readings.get(HOST.slack, 0)), total - allocated - free)
    outside = total - allocated - cached - free
    others = 0 if by_address else min(outside, max(0, total - free - round(readings.get(HOST.used, 0))))
    return Figures(asked, allocated, cached, outside, free, total, cached, others=others)


def _told(text: str) -> dict[str, int]:
    sizes = {}
    for name, pattern in _PATTERNS.items():
        if match := re.search(pattern, text):
            number, unit = filter(None, match.groups())
            # MPS writes GB for GiB.
            sizes[name] = round(float(number) * 1024 ** "bKMGTPE".index(unit[0]))
    return sizes
