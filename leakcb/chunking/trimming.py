"""Gives back the holes that a loop over chunks leaves in the host's heap."""

from __future__ import annotations

import contextlib
import sys
import time

import torch

from leakcb.model.gauges import HOST
from leakcb.model.sizes import MIB
from leakcb.probes.host import Resident
from leakcb.probes.malloc import trim_heap
from leakcb.support.signals import pass_on_signals

# Less growth than this is not worth the page faults of a trim.
_TOLERATED_BYTES = 16 * MIB
# Touching that much new memory takes longer than this, so there is no need to look more often.
_SECONDS_BETWEEN_LOOKS = 0.004


class Trimmer:
    """Trims the heap between chunks.

    Small allocations land in the space that a chunk's tensors have left, so glibc cannot fit the next chunk's
    there and takes more. A trim costs page faults, so there is one only when memory has grown beyond the output.
    """

    def __init__(self, devices: set[torch.device]) -> None:
        #: The new memory that the finished chunks' outputs take.
        self.output_bytes = 0
        self._wanted = sys.platform == "linux" and all(device.type == "cpu" for device in devices)
        self._level: float | None = None
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def between_chunks(self) -> None:
        if not self._wanted or (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        try:
            # The file is opened each time, since a graph may keep this object for long.
            with contextlib.closing(Resident()) as resident:
                used = resident(high_water=False)[HOST.used] - self.output_bytes
        except OSError as error:  # A sandbox may have no /proc.
            pass_on_signals(error)
            return
        if self._level is None:
            # One chunk has run since the start or the last trim, so this level includes what a chunk needs.
            self._level = used
        elif used > self._level + _TOLERATED_BYTES:
            trim_heap()
            self._level = None
