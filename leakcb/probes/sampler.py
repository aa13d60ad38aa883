"""Reads each probe as often as its cost allows, and works out what is free in each memory."""

from __future__ import annotations

import errno
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from leakcb.model.gauges import HANDLES, HOST, SHARED_MEMORY, WORKERS, Gauge, Memory, Readings
from leakcb.probes import devices, handles, host, limits, malloc, workers
from leakcb.probes.devices import cuda
from leakcb.probes.missing import MissingReading
from leakcb.support import signals
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.signals import pass_on_signals
from leakcb.support.time_budget import Budgets, Throttle

T = TypeVar("T")
Glance = Callable[[], tuple[float, ...]]
"""Reads a few levels of one memory, always in the same order."""
_USED, _HIGH_WATER = HOST.used, HOST.high_water
# Being out of descriptors or memory passes, and is when the readings matter most.
_PASSING = (errno.ENOMEM, errno.ENFILE, errno.EMFILE)
# A probe that an inspection asks for is read if the budget could pay for it this many times.
_AFFORDABLE = 8


@dataclass
class _SlowProbe:
    """A probe that costs too much to be read at every sample."""

    subject: str
    read: Callable[[], Readings]
    throttle: Throttle
    for_inspections: bool = False
    tells_room: bool = True


class _Ceiling(NamedTuple):
    """A memory's limit, the gauge that counts toward it, and the most that this gauge can reach."""

    limit: float
    gauge: Gauge
    most: float


class Sampler:
    """Each probe fails alone: one that cannot be read is told once, and its gauges are left out."""

    def __init__(self, memory_limit: Mapping[str, int], budgets: Budgets, errors: InternalErrors) -> None:
        self._memory_limit, self._budgets, self._errors = memory_limit, budgets, errors
        self.devices: dict[Memory, devices.Device] = {}
        self.missing: list[str] = []
        """What cannot be read, in the user's words."""
        self._resident, self._workers = host.Resident(), workers.WorkerProbe()
        self._ceilings: dict[Memory, _Ceiling] = {}
        self._workers_bytes: float | None = None
        self._workers_since = self._pinned = 0
        # Each throttle is given the usual seconds of one reading, and its share of the time. The shares come to 0.1%.
        throttle = functools.partial(Throttle, budgets.clock)
        self._calm_workers = throttle(3e-3, 0.0003, gap=6, thinning=2)
        self._rising_workers = throttle(3e-3, 0.0006, gap=3, thinning=16)
        self._worker_probe = _SlowProbe("the workers' memory", self._read_workers, self._calm_workers)
        self._slow = [
            _SlowProbe("the heap", malloc.read_heap, throttle(2e-4, 0.0004, gap=1, thinning=96), True, False),
            _SlowProbe("the open files", handles.read_handles, throttle(3e-5, 0.0001, gap=2, thinning=64), True),
            self._worker_probe,
            _SlowProbe("the limits", self._read_limits, throttle(3e-4, 0.0002, gap=1, thinning=2, rest=0.25)),
        ]

    def read(self, neighbours_bytes: float = 0.0) -> Readings:
        """The cheap gauges. `neighbours_bytes` is what the other ranks on this host use; they share `memory_limit`."""
        pinned = self._try("pinned memory", cuda.pinned_bytes)
        self._pinned = pinned or 0
        readings = self._try("host memory", functools.partial(self._resident, self._pinned)) or {}
        if pinned is not None:
            readings[HOST.pinned] = pinned
        for memory, device in self.devices.items():
            readings.update(self._try(f"{memory} memory", device.read) or {})
        for memory, (limit, gauge, most) in self._ceilings.items():
            if gauge not in readings:
                continue
            free = most - readings[gauge]
            used = readings[memory.used] + ((self._workers_bytes or 0) + neighbours_bytes if memory == HOST else 0)
            if (chosen := self._chosen_limit(memory)) and chosen - used < free:
                limit, gauge, free = chosen, memory.used, chosen - used
            readings[memory.limit], readings[memory.free] = limit, max(0.0, free)
            if memory == HOST:
                readings[HOST.limits_address_space] = gauge == HOST.address_space
        if self._workers_bytes is not None and (room := self._try("/dev/shm", limits.shared_memory_room)):
            shared = SHARED_MEMORY
            readings.update({shared.used: room.limit - room.free, shared.free: room.free, shared.limit: room.limit})
        return readings

    def glances(self) -> dict[Memory, Glance]:
        """The cheapest way to see each memory fill."""
        glances: dict[Memory, Glance] = {memory: device.glance for memory, device in self.devices.items()}
        glances[HOST] = self._glance_at_host
        glances[HANDLES] = lambda: (handles.open_files(),)
        glances[WORKERS] = lambda: (workers.anonymous_bytes(),)
        if self._workers_bytes is not None:
            glances[SHARED_MEMORY] = _glance_at_shared_memory
        return glances

    def read_slow(
        self, step: int, *, suspicious: bool = False, inspecting: bool = False, urgent: bool = False
    ) -> Readings:
        """The costly gauges that are due, and those that an inspection needs. If `urgent`, all that tell the room."""
        readings: Readings = {}
        for probe in self._slow:
            is_workers, throttle = probe is self._worker_probe, probe.throttle
            rising = self._workers.rising if is_workers else suspicious
            budget = self._budgets.for_readings(suspicious=rising, workers=is_workers)
            if inspecting and suspicious and probe.for_inspections:  # the reading is part of the inspection
                budget = self._budgets.suspicion
            wanted = inspecting and probe.for_inspections and budget.balance > _AFFORDABLE * throttle.cost
            wanted |= urgent and probe.tells_room
            if not wanted and not throttle.is_due(step, budget):
                continue
            cost = self._budgets.clock.stopwatch(throttle.usual_seconds)
            readings.update(self._try(probe.subject, probe.read) or {})
            since = 0
            if is_workers and WORKERS.private in readings:  # new workers are read closely again
                since = self._workers_since = step if readings[WORKERS.replaced] else min(step, self._workers_since)
                throttle = probe.throttle = self._rising_workers if self._workers.rising else self._calm_workers
            throttle.done(step, cost(), budget, since=since)
        return readings

    def read_all(self) -> Readings:
        """Every gauge, whatever it costs."""
        slow = [self._try(probe.subject, probe.read) or {} for probe in self._slow]
        return {gauge: value for readings in (*slow, self.read()) for gauge, value in readings.items()}

    def read_devices(self) -> Readings:
        """The gauges of the devices that are in use, without a word if one cannot be read."""
        readings: Readings = {}
        for kind in devices.KINDS.values():
            with signals.suppress(Exception):
                for device in kind.in_use():
                    readings.update(device.read())
        return readings

    def level_reader(self, memory: Memory) -> Callable[[], float]:
        """A function that another thread may call to read how much of a memory is in use."""
        read, gauge = (
            (self.devices[memory].read, memory.allocated) if memory.is_device else (host.Resident(), HOST.used)
        )
        return lambda: read()[gauge]

    def close(self) -> None:
        self._resident.close()

    def _glance_at_host(self) -> tuple[float, ...]:
        now = self._resident(self._pinned)
        used = now[_USED]
        ceiling = self._ceilings.get(HOST)
        return used, now.get(_HIGH_WATER, 0), now[ceiling.gauge] if ceiling else used

    def _chosen_limit(self, memory: Memory) -> int | None:
        return self._memory_limit.get(memory) or self._memory_limit.get(memory.kind)

    def _read_workers(self) -> Readings:
        if self._workers_bytes is None and workers.daemon_children():
            self._workers_bytes = 0
        readings = self._workers()
        self._workers_bytes = readings.get(WORKERS.private, self._workers_bytes)
        return readings

    def _read_limits(self) -> Readings:
        for name, kind in devices.KINDS.items():
            for device in self._try(f"{name} memory", kind.in_use) or ():
                self.devices.setdefault(device.memory, device)
        rooms = {memory: self._try(f"the limit of {memory}", device.room) for memory, device in self.devices.items()}
        rooms[HOST] = self._try("the host's limit", limits.host_room)
        now = self.read()
        for memory, room in rooms.items():
            gauge = HOST.address_space if isinstance(room, limits.AddressSpaceRoom) else memory.used
            if room and gauge in now:
                self._ceilings[memory] = _Ceiling(room.limit, gauge, now[gauge] + room.free)
            elif self._chosen_limit(memory):  # it holds even where the real limit cannot be read
                self._ceilings.setdefault(memory, _Ceiling(math.inf, gauge, math.inf))
        return {}

    def _try(self, subject: str, probe: Callable[[], T]) -> T | None:
        if subject in self.missing:
            return None
        try:
            return probe()
        except MissingReading as error:
            self.missing.append(subject)
            self._errors.warn_once(subject, f"cannot read {subject} ({error}), so that reading is missing")
        except Exception as error:
            pass_on_signals(error)
            if not isinstance(error, MemoryError) and getattr(error, "errno", None) not in _PASSING:
                self.missing.append(subject)
            # One cause, such as a hidden /proc, is told once. The run's last line lists all that it has cost.
            name = type(error).__name__
            self._errors.report(f"probe {name}", f"cannot read {subject} ({name}: {error}), so that reading is missing")
        return None


def _glance_at_shared_memory() -> tuple[float, ...]:
    room = limits.shared_memory_room()
    return (room.limit - room.free,) if room else ()
