"""The caching allocator that CUDA, ROCm and XPU share."""

from __future__ import annotations

from typing import Any, ClassVar

import psutil
import torch

from leakcb.model.gauges import Memory, Readings
from leakcb.probes.devices.base import Device
from leakcb.probes.limits import Room
from leakcb.probes.missing import MissingReading
from leakcb.support import signals


def stat(stats: dict[str, Any], name: str, which: str = "current") -> int:
    return int(stats.get(name, {}).get("all", {}).get(which, 0))


class CachingDevice(Device):
    """`used` is what the allocator cannot give back, so a full but healthy cache is no pressure."""

    kind: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.index = index
        self.memory = Memory(f"{self.kind}:{index}")

    @classmethod
    def backend(cls) -> Any:
        return getattr(torch, cls.kind, None)

    @classmethod
    def in_use(cls) -> list[Device]:
        backend = cls.backend()
        if backend is None or not backend.is_initialized():
            return []
        devices = [cls(index) for index in range(backend.device_count())]
        return [device for device in devices if stat(device.stats(), "reserved_bytes")]

    @classmethod
    def of(cls, device: torch.device) -> Device:
        return cls(cls.backend().current_device() if device.index is None else device.index)

    def stats(self) -> dict[str, Any]:
        # One call, as memory_allocated() and its kin each flatten and sort every statistic.
        try:
            return dict(self.backend().memory_stats_as_nested_dict(self.index))
        except (AttributeError, RuntimeError):
            raise MissingReading("its allocator keeps no statistics") from None

    def read(self) -> Readings:
        memory, stats = self.memory, self.stats()
        allocated, stranded = stat(stats, "allocated_bytes"), stat(stats, "inactive_split_bytes")
        return {
            memory.allocated: allocated,
            memory.used: allocated + stranded,
            memory.stranded: stranded,
            memory.reserved: stat(stats, "reserved_bytes"),
            memory.retries: stats.get("num_alloc_retries", 0),
            memory.high_water: stat(stats, "allocated_bytes", "peak"),
            memory.turnover: stat(stats, "requested_bytes", "allocated"),
        }

    def glance(self) -> tuple[float, ...]:
        stats = self.stats()
        allocated = stats["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"], allocated["current"] + stat(stats, "inactive_split_bytes")

    def room(self) -> Room | None:
        backend = self.backend()
        try:
            now = self.read()
        except MissingReading:  # the driver's figures still hold
            now = {}
        reserved, used = now.get(self.memory.reserved, 0), now.get(self.memory.used, 0)
        try:
            free, total = backend.mem_get_info(self.index)
        except (AttributeError, RuntimeError):  # some XPUs cannot tell
            total = backend.get_device_properties(self.index).total_memory
            free = total - reserved
        if self._shares_the_hosts_memory():
            # The driver counts the page cache as taken, though the kernel drops it on demand.
            free = max(free, psutil.virtual_memory().available)
        try:
            limit = int(total * backend.get_per_process_memory_fraction(self.index)) or total
        except (AttributeError, RuntimeError):  # older torch, or another allocator
            limit = total
        return Room(max(0, int(min(free + reserved, limit) - used)), limit)

    def empty_cache(self) -> None:
        with self.backend().device(self.index):  # or it takes memory on device 0
            self.backend().empty_cache()

    def _shares_the_hosts_memory(self) -> bool:
        """As on Jetson and DGX Spark."""
        with signals.suppress(Exception):  # not every back end can tell
            return bool(self.backend().get_device_properties(self.index).is_integrated)
        return False
