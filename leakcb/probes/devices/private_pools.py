"""The memory that CUDA graphs and `torch.cuda.MemPool`s have set aside. It looks like free cache, and is not."""

from __future__ import annotations

import contextlib
import gc
import sys
from typing import Any

import torch

from leakcb.model.sizes import MIB
from leakcb.probes.devices.caching import stat
from leakcb.support import cuda_private

_SHARED_POOL = (0, 0)
# With less cache than this, no pool is worth the listing of every block.
_LEAST_CACHE = 32 * MIB


class PrivatePools:
    """`idle` is their free bytes, and `stranded` the part of those that the allocator counts as split blocks."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.idle = self.stranded = 0
        self._listed_at: object = None
        self._owned_at: object = None
        self._owned: set[object] = set()

    def update(self, stats: dict[str, Any]) -> None:
        cache = stat(stats, "reserved_bytes") - stat(stats, "allocated_bytes")
        # Releases before 2.13 do not say whether there are any pools.
        if cache < _LEAST_CACHE or not stats.get("reserved_bytes_by_private_pools", True):
            self.idle = self.stranded = 0
            self._listed_at = None
            return
        # Listing the segments is slow, so it waits until one of these has changed.
        state = (stat(stats, "reserved_bytes"), _owner_references(), self.idle and cache)
        if state == self._listed_at:
            return
        self._listed_at = state
        segments = [
            segment
            for segment in cuda_private.segments()
            if segment["device"] == self._index and segment.get("segment_pool_id", _SHARED_POOL) != _SHARED_POOL
        ]
        owned = self._still_owned({segment["segment_pool_id"] for segment in segments})
        self.idle = self.stranded = 0
        for segment in segments:
            if segment["segment_pool_id"] in owned:
                free = segment["total_size"] - segment["active_size"]
                self.idle += free
                if segment["active_size"] and not segment.get("is_expandable"):
                    self.stranded += free

    def _still_owned(self, pools: set[object]) -> set[object]:
        """A pool stays listed after its graph has gone, but the allocator then frees it when it needs the room."""
        if not pools or gc.get_freeze_count():  # frozen objects cannot be searched
            return pools
        # The search takes tens of milliseconds, so it waits until an owner has come or gone.
        if self._owned_at != (pools, _owner_references()):
            self._owned = _owned_pools()
            self._owned_at = (pools, _owner_references())
        return self._owned


def _owner_classes() -> list[type]:
    classes = [cls for name in ("CUDAGraph", "MemPool") if (cls := getattr(torch.cuda, name, None))]
    for cls in classes:
        classes += type.__subclasses__(cls)
    return classes


def _owner_references() -> int:
    """Changes when a graph or pool is made or freed, since each instance refers to its class."""
    return sum(map(sys.getrefcount, _owner_classes()))


def _owned_pools() -> set[object]:
    classes, pools = _owner_classes(), set()
    for each in gc.get_referrers(*classes):
        if any(type(each) is cls for cls in classes):
            with contextlib.suppress(RuntimeError):  # a graph that is not captured, or was reset, has no pool
                pools.add(each.pool() if issubclass(type(each), torch.cuda.CUDAGraph) else each.id)
    return pools
