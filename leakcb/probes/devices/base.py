"""What leakcb needs from a device."""

from __future__ import annotations

import abc
from typing import ClassVar

import torch

from leakcb.model.gauges import Memory, Readings
from leakcb.probes.limits import Room


class Device(abc.ABC):
    """One device. A module of this package names its subclass `DEVICE`."""

    memory: Memory
    error_pattern: ClassVar[str]
    """Matches the text of its out-of-memory errors."""

    @classmethod
    @abc.abstractmethod
    def in_use(cls) -> list[Device]:
        """The devices of this kind on which the process has memory. May raise `MissingReading`."""

    @classmethod
    @abc.abstractmethod
    def of(cls, device: torch.device) -> Device:
        """The device that torch means by this name."""

    @abc.abstractmethod
    def read(self) -> Readings:
        """The gauges, with at least `allocated` (in tensors) and `used` (which counts toward the limit)."""

    def glance(self) -> tuple[float, ...]:
        """The levels that rise as the device fills, at the least cost."""
        return (self.read()[self.memory.used],)

    @abc.abstractmethod
    def room(self) -> Room | None:
        """What the allocator could still hand out. Slower than `read`, and only for a device that is in use."""

    @abc.abstractmethod
    def empty_cache(self) -> None:
        """Give the allocator's unused memory back to the driver."""

    def could_use_expandable_segments(self) -> bool:
        """Whether its allocator has this remedy for fragmentation, and does not use it yet."""
        return False
