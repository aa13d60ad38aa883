"""What a memory gains beyond what the walks add up."""

from __future__ import annotations

import functools

from leakcb.detection.series import Rise, Series
from leakcb.heap import tree
from leakcb.leaks import thresholds
from leakcb.leaks.inspection import Inspection
from leakcb.model.gauges import HOST, MPS, Memory
from leakcb.model.position import Position

# A step's own variables differ by fewer graphs than this from one inspection to the next.
_MANY_GRAPHS = 4


def key_of(memory: Memory) -> frozenset[str]:
    """All growth without a holder in one memory is one finding."""
    return frozenset([f"unattributed {memory}"])


class Residual:
    """One memory's running total, from inspection to inspection."""

    def __init__(self, memory: Memory) -> None:
        self.disturbed = False
        """Set it when leakcb's own work upsets the next reading, or when the next walk will reach further."""
        self._memory = memory
        self._series = Series(tolerance=thresholds.LEAST_SIZE)
        self._last: Position | None = None
        self._total = 0.0
        self._own_bytes = 0.0
        self._graphs = 0.0
        self._unfilled: float | None = None
        """The most that arrays made in advance can still add to the resident pages as they are filled."""

    def update(self, inspection: Inspection, own_bytes: float) -> Rise | None:
        """`own_bytes` is what the searches keep on the host."""
        at = inspection.at
        graphs = inspection.walk.top.total.get(tree.GRAPHS, 0)
        # The compiler and the allocator's history take memory, and a walk cannot size graphs.
        # So a stretch in which one of those has acted is left out.
        compiled = at.change_since(self._last or at, HOST.compilations) > 0
        history_ran = self._memory == HOST and inspection.history_ran
        if compiled or history_ran or abs(graphs - self._graphs) >= _MANY_GRAPHS:
            self._last = at
        elif self._is_comparable(inspection):
            self._total += self._gain(inspection, own_bytes)
            self._series.add_reading(at, self._total)
            self._last = at
            self._own_bytes = own_bytes
            self.disturbed = False
        self._graphs = graphs
        return self._series.rise()

    def _is_comparable(self, inspection: Inspection) -> bool:
        """If not, the stretch goes on to a later inspection."""
        at = inspection.at
        heap_was_skipped = HOST.live_heap in inspection.curves.latest and HOST.live_heap not in at.readings
        holder_grows = any(each.significant and each.largest_memory == HOST for each in inspection.found)
        if self._memory == HOST and heap_was_skipped and holder_grows:
            return False  # The gaps in the heap that a growing holder pins would pass for live bytes.
        return (at.phase == "train" or not at.train_step) and not inspection.final

    def _gain(self, inspection: Inspection, own_bytes: float) -> float:
        """What has been added since the last reading, outside the walk."""
        at, memory = inspection.at, self._memory
        before = self._last or at
        if self.disturbed or (HOST.live_heap in before.readings) != (HOST.live_heap in at.readings):
            # A search has memory of its own, and what it newly finds was there before. So the old rate goes on.
            rise = self._series.rise()
            return rise.rate * (at.step - before.step) if rise else 0
        walked = at.change_since(before, memory.walked)
        if memory != HOST:
            return at.change_since(before, memory.allocated) + at.change_since(before, memory.pools) - walked
        return self._live_on_host(inspection, before) - walked - (own_bytes - self._own_bytes)

    def _live_on_host(self, inspection: Inspection, before: Position) -> float:
        """The change in live bytes."""
        at = inspection.at
        change = functools.partial(at.change_since, before)
        pinned = change(HOST.pinned)
        used = change(HOST.used) - pinned
        # On a Mac the device's memory is part of the process's footprint.
        used -= max(0.0, min(used, change(MPS.driver)))
        # Pinned blocks are rounded up to a power of two, so a holder's can be twice what a walk adds up.
        pinned -= max(0.0, min(pinned / 2, change(HOST.walked)))
        # The pages of an array made in advance raise `used` alone, and are no growth. What is mapped past malloc is.
        mapped = min(used, change(HOST.address_space)) if HOST.address_space in at.readings else used
        if HOST.live_heap in at.readings:
            live = change(HOST.live_heap)
            past_malloc = mapped - live - change(HOST.slack)
            return pinned + live + (past_malloc if past_malloc > thresholds.MAPPED_SIZE else 0)
        if HOST.live_heap in inspection.curves.latest:
            return pinned + mapped
        # Other allocators reserve address space far ahead, so resident pages may rise within it for any reason.
        # No more than the size of the walked arrays is put down to their being filled.
        if self._unfilled is None:
            self._unfilled = before.readings[HOST.walked]
        filled = min(self._unfilled, used - mapped)
        self._unfilled -= filled
        return pinned + used - filled
