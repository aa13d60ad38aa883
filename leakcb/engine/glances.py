"""Samples are too far apart to catch a sudden leak, so cheap readings between them, called glances, ask for one."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from leakcb.model.gauges import HOST, WORKERS, Memory
from leakcb.probes.sampler import Glance
from leakcb.support import signals
from leakcb.support.clock import Clock
from leakcb.support.time_budget import DEVICE_GLANCES, HOST_GLANCES, OTHER_GLANCES

_USUAL_SECONDS = 1e-5
# A memory gets a glance at every step for this long after it has risen notably, and at a stage's start.
_ALERT_STEPS = 32


@dataclass
class _Watch:
    """The glances at one memory."""

    read: Glance
    share: float = OTHER_GLANCES
    notable: float = math.inf
    due_time: float = 0.0
    last_cost: float = _USUAL_SECONDS
    alert_until: int = _ALERT_STEPS
    lowest: dict[int, float] = field(default_factory=dict)
    """Each level's lowest value since it last rose notably."""
    highest: dict[int, float] = field(default_factory=dict)


class Glances:
    """Runs on the path that counts steps, without the engine's lock. It refers to nothing of the user's."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._watches: dict[Memory, _Watch] = {}
        self.due_time = math.inf
        self.has_risen = False
        """Whether a level has risen notably. Whoever takes the sample resets this and `is_higher`."""
        self.is_higher = False
        """Whether it is also notably higher than it has been."""

    def aim(self, glances: Mapping[Memory, Glance], notable: Mapping[Memory, float]) -> None:
        """`notable` is the rise of each memory that calls for a sample."""
        watches = {memory: self._watches.get(memory) or _Watch(read) for memory, read in glances.items()}
        devices = sum(memory.is_device for memory in watches)
        for memory, watch in watches.items():
            if not watch.lowest:
                self._compare(watch, 0)
            watch.notable = notable.get(HOST if memory == WORKERS else memory, math.inf)
            if memory.is_device:
                watch.share = DEVICE_GLANCES / devices
            elif memory == HOST:
                watch.share = HOST_GLANCES
        self._watches = watches
        self.due_time = min(watch.due_time for watch in watches.values())

    def glance(self, step: int, now: float) -> bool:
        """Read the memories that are due, and return whether a sample is needed."""
        due_time = math.inf
        for watch in self._watches.values():
            if now >= watch.due_time:
                start = time.perf_counter()
                self._compare(watch, step)
                cost = self._clock.cost(time.perf_counter() - start, _USUAL_SECONDS)
                # The lesser of the last two costs counts, since one that was preempted says little about the next.
                rest = 0.0 if step < watch.alert_until else min(cost, watch.last_cost) / watch.share
                watch.due_time = now + rest
                watch.last_cost = cost
            due_time = min(due_time, watch.due_time)
        self.due_time = due_time
        return self.has_risen

    def _compare(self, watch: _Watch, step: int) -> None:
        levels: tuple[float, ...] = ()
        with signals.suppress(Exception):  # The samples tell of a probe that fails.
            levels = watch.read()
        for index, value in enumerate(levels):
            lowest = watch.lowest[index] = min(value, watch.lowest.get(index, value))
            if value - lowest > watch.notable:
                self.has_risen = True
                watch.lowest[index] = value
                watch.alert_until = step + _ALERT_STEPS
                if value > watch.highest.get(index, 0) + watch.notable:
                    self.is_higher = True
                    watch.highest[index] = value
