"""CUDA (and ROCm, which torch calls CUDA), XPU and MPS. Nothing here starts a device, waits for one or resets a peak.

A device's `used` is what its allocator cannot give back, so a full but healthy cache is no pressure.
"""

from __future__ import annotations

from typing import Any

import torch

from leakcb.probes.limits import Room


def _backend(device: str) -> tuple[Any, int]:
    kind, _, index = device.partition(":")
    return getattr(torch, kind), int(index or 0)


def _stat(stats: dict[str, Any], name: str, which: str = "current") -> int:
    return int(stats.get(name, {}).get("all", {}).get(which, 0))


def in_use() -> list[str]:
    found = []
    for kind in ("cuda", "xpu"):
        backend: Any = getattr(torch, kind, None)
        if hasattr(backend, "memory_stats_as_nested_dict") and backend.is_initialized():
            stats = map(backend.memory_stats_as_nested_dict, range(backend.device_count()))
            found += [f"{kind}:{index}" for index, each in enumerate(stats) if _stat(each, "reserved_bytes")]
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        found.append("mps")
    return found


class Device:
    def __init__(self, name: str) -> None:
        self.name = name
        self._peak = self._spike = 0

    def read(self) -> dict[str, float]:
        backend, index = _backend(self.name)
        if self.name == "mps":
            allocated = backend.current_allocated_memory()
            values = {"allocated": allocated, "used": allocated, "driver": backend.driver_allocated_memory()}
        else:
            # One call: memory_allocated() and its kin each flatten and sort every statistic.
            stats = backend.memory_stats_as_nested_dict(index)
            allocated, peak = _stat(stats, "allocated_bytes"), _stat(stats, "allocated_bytes", "peak")
            stranded = _stat(stats, "inactive_split_bytes")
            if peak != self._peak:
                self._peak, self._spike = peak, peak - allocated if self._peak else 0
            values = {
                "allocated": allocated,
                "used": allocated + stranded,
                "reserved": _stat(stats, "reserved_bytes"),
                "retries": stats.get("num_alloc_retries", 0),
                # A step's activations reuse the stranded blocks.
                "spike": max(0, self._spike - stranded),
            }
        return {f"{self.name}/{what}": value for what, value in values.items()}

    def room(self) -> Room | None:
        """What the allocator could still hand out. Only for a device in use: elsewhere this creates a context."""
        backend, index = _backend(self.name)
        now = self.read()
        used = int(now[f"{self.name}/used"])
        if self.name == "mps":
            limit = backend.recommended_max_memory() if hasattr(backend, "recommended_max_memory") else 0
            return Room(limit - used, limit) if limit else None
        try:
            free, total = backend.mem_get_info(index)
        except (AttributeError, RuntimeError):  # some XPUs cannot tell
            total = backend.get_device_properties(index).total_memory
            free = total - now[f"{self.name}/reserved"]
        try:
            limit = int(total * backend.get_per_process_memory_fraction(index))
        except (AttributeError, RuntimeError):  # older torch, or another allocator
            limit = total
        return Room(int(min(free + now[f"{self.name}/reserved"], limit)) - used, limit)

    def empty_cache(self) -> None:
        backend, index = _backend(self.name)
        if self.name == "mps":
            backend.empty_cache()
        else:
            with backend.device(index):  # or it takes memory on device 0
                backend.empty_cache()


def read_pinned() -> dict[str, float]:
    if not (torch.cuda.is_initialized() and hasattr(torch.cuda, "host_memory_stats")):
        return {}
    return {"host/pinned": torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)}
