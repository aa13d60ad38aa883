"""What a memory gains beyond what the walks add up."""

from __future__ import annotations

from leakcb.detection.series import Rise, Series
from leakcb.heap import tree
from leakcb.leaks import thresholds
from leakcb.leaks.inspection import Inspection
from leakcb.model.gauges import HOST, MPS, Memory
from leakcb.model.position import Position

# A step's own variables differ by fewer graphs than this from one inspection to the next.
_MANY_GRAPHS = 4


class Residual:
    """One memory's running total, from inspection to inspection."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._series = memory, Series(tolerance=thresholds.LEAST_SIZE)
        self._last: Position | None = None
        self._total = self._own_bytes = self._graphs = 0.0
        self._disturbed = False
        self._unfilled: float | None = None
        """The most that arrays made in advance can still add to the resident pages as they are filled."""

    def update(self, inspection: Inspection, *, disturbed: bool, own_bytes: float = 0) -> Rise | None:
        """`disturbed` is whether a search has upset the readings since the last inspection, or has widened the walk.

        `own_bytes` is what the searches keep on the host.
        """
        at, on_host = inspection.at, self._memory == HOST
        self._disturbed |= disturbed
        heap_is_read = HOST.live_heap in inspection.curves.latest
        pinning = any(each.significant and each.largest_memory == HOST for each in inspection.found)
        graphs, self._graphs = self._graphs, inspection.walk.top.total.get(tree.GRAPHS, 0)
        compiled = at.change_since(self._last or at, HOST.compilations) > 0
        # The compiler and the allocator's history take memory, and a walk cannot size graphs. Then this stretch says
        # nothing.
        if compiled or (on_host and inspection.history_ran) or abs(self._graphs - graphs) >= _MANY_GRAPHS:
            self._last = at
        elif on_host and pinning and heap_is_read and HOST.live_heap not in at.readings:
            pass  # the heap was too costly to read, and the gaps that a growing holder pins would pass for live bytes
        elif (at.phase == "train" or not at.train_step) and not inspection.final:
            before = self._last or at
            if self._disturbed or (HOST.live_heap in before.readings) != (HOST.live_heap in at.readings):
                # A search has memory of its own, and what it newly finds was there before. So the old rate goes on.
                rise = self._series.rise()
                self._total += rise.rate * (at.step - before.step) if rise else 0
            else:
                self._total += self._kept(before, at, heap_is_read) - at.change_since(before, self._memory.walked)
                self._total -= own_bytes - self._own_bytes if on_host else 0
            self._last, self._disturbed, self._own_bytes = at, False, own_bytes
            self._series.add_reading(at, self._total)
        return self._series.rise()

    def _kept(self, before: Position, at: Position, heap_is_read: bool) -> float:
        """The change in live bytes."""
        if self._memory != HOST:
            return at.change_since(before, self._memory.allocated) + at.change_since(before, self._memory.pools)
        gauges = (HOST.used, HOST.pinned, HOST.walked, HOST.address_space, HOST.live_heap, HOST.slack, MPS.driver)
        used, pinned, walked, address_space, live, slack, driver = (at.change_since(before, each) for each in gauges)
        used -= pinned
        # On a Mac the device's memory is part of the process's footprint.
        used -= max(0.0, min(used, driver))
        # Pinned blocks are rounded up to a power of two, so a holder's can be twice what a walk adds up.
        pinned -= max(0.0, min(pinned / 2, walked))
        # The pages of an array made in advance raise `used` alone, and are no growth. What is mapped past malloc is.
        mapped = min(used, address_space) if HOST.address_space in at.readings else used
        if HOST.live_heap in at.readings:
            beyond = mapped - live - slack
            return pinned + live + (beyond if beyond > thresholds.MAPPED_SIZE else 0)
        if heap_is_read:
            return pinned + mapped
        # Other allocators reserve address space far ahead, so only the size of the arrays limits that excuse.
        unfilled = before.readings[HOST.walked] if self._unfilled is None else self._unfilled
        filled = min(unfilled, used - mapped)
        self._unfilled = unfilled - filled
        return pinned + used - filled
