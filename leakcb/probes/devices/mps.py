"""Apple's GPUs."""

from __future__ import annotations

import os

import torch

from leakcb.model.gauges import MPS, Readings
from leakcb.probes.devices.base import Device
from leakcb.probes.limits import Room

# The allocator refuses a buffer once the driver's memory passes this multiple of Metal's recommended maximum.
_HIGH_WATERMARK_RATIO = 1.7


class Mps(Device):
    """`used` is the driver's memory, which is what the allocator checks. It includes the cache of compiled graphs."""

    memory = MPS
    error_pattern = "MPS|buffer size"

    @classmethod
    def in_use(cls) -> list[Device]:
        return [cls()] if torch.backends.mps.is_available() and torch.mps.current_allocated_memory() else []

    @classmethod
    def of(cls, device: torch.device) -> Device:
        return cls()

    def read(self) -> Readings:
        driver = torch.mps.driver_allocated_memory()
        return {MPS.allocated: torch.mps.current_allocated_memory(), MPS.used: driver, MPS.driver: driver}

    def room(self) -> Room | None:
        ratio = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO") or _HIGH_WATERMARK_RATIO)
        # With a ratio of 0, or on torch 2.4, the only known limit is the host's, whose memory the device shares.
        limit = int(ratio * torch.mps.recommended_max_memory()) if hasattr(torch.mps, "recommended_max_memory") else 0
        return Room(max(0, limit - torch.mps.driver_allocated_memory()), limit) if limit else None

    def empty_cache(self) -> None:
        torch.mps.empty_cache()


DEVICE = Mps
