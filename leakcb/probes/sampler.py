"""Reads each probe as often as its cost allows, and works out what is free in each memory."""

from __future__ import annotations

import errno
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

from leakcb.probes import devices, handles, host, limits, malloc, workers
from leakcb.probes.devices import cuda
from leakcb.probes.missing import MissingReading
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.signals import pass_on_signals
from leakcb.support.time_budget import Cadence, Ration

T = TypeVar("T")
Readings = dict[str, float]
_PASSING = (errno.ENOMEM, errno.ENFILE, errno.EMFILE)
_SUBJECTS = {"heap": "the heap", "workers": "the workers' memory", "handles": "the open files", "limits": "the limits"}


class Sampler:
    """Each probe fails alone: one that cannot be read is told once, and its gauges are left out."""

    def __init__(self, memory_limit: Mapping[str, int], faults: InternalErrors) -> None:
        self._memory_limit, self._faults = memory_limit, faults
        self._resident = host.Resident()
        self.devices: dict[str, devices.Device] = {}
        self.neighbours_bytes = 0.0
        """What other ranks on this host use; they share `memory_limit`."""
        self.missing: list[str] = []
        """What cannot be read, in the user's words."""
        self._workers_bytes = 0.0
        self._has_workers = False
        # By memory: its limit, and the most that this process's use can reach.
        self._ceilings: dict[str, tuple[float, float]] = {}
        self._workers, self._workers_since = workers.Workers(), 0
        self._calm_workers = Cadence(0.0004, 0.12, gap=6, thinning=2)
        self._rising_workers = Cadence(0.0006, 1.5, gap=3, thinning=16)
        self._slow: dict[str, tuple[Callable[[], Readings], Cadence]] = {
            "heap": (malloc.read_heap, Cadence(0.0006, 0.08, gap=1, thinning=96)),
            "workers": (self._read_workers, self._calm_workers),
            "handles": (handles.read_handles, Cadence(0.0001, 0.01, gap=2, thinning=64)),
            "limits": (self._read_limits, Cadence(0.0003, 0.02, gap=1, thinning=2)),
        }

    def restart(self) -> None:
        """A new stage counts its steps from 0."""
        for _, cadence in self._slow.values():
            cadence.next_step = 0

    def refill(self, donor: Ration) -> None:
        self._slow["heap"][1].refill(donor)

    def read(self) -> Readings:
        """The cheap gauges, which are read at every sample."""
        pinned = self._try("pinned memory", cuda.pinned_bytes)
        readings = self._try("host memory", functools.partial(self._resident, pinned or 0)) or {}
        if pinned is not None:
            readings["host/pinned"] = pinned
        for name, device in self.devices.items():
            readings.update(self._try(f"{name} memory", device.read) or {})
        for memory, (limit, ceiling) in self._ceilings.items():
            if (used := readings.get(f"{memory}/used")) is None:
                continue
            free = ceiling - used
            chosen = self._memory_limit.get(memory) or self._memory_limit.get(memory.partition(":")[0])
            others = self._workers_bytes + self.neighbours_bytes if memory == "host" else 0
            if chosen and chosen - used - others < free:
                limit, free = chosen, chosen - used - others
            readings[f"{memory}/limit"], readings[f"{memory}/free"] = limit, max(0.0, free)
        if self._has_workers and (room := self._try("/dev/shm", limits.shared_memory_room)):
            readings.update({"shm/used": room.limit - room.free, "shm/free": room.free, "shm/limit": room.limit})
        return readings

    def read_slow(self, step: int, now: float, *, forced: tuple[str, ...] = ()) -> Readings:
        """The gauges that are due. A `forced` probe may go a little into debt."""
        readings: Readings = {}
        for name, (probe, cadence) in self._slow.items():
            if cadence.due(step, now) or (name in forced and cadence.ration.balance(now) > -0.3):
                with cadence.ration.spending():
                    readings.update(self._try(_SUBJECTS[name], probe) or {})
                if name == "workers":
                    self._workers_since = step if readings.get("workers/replaced") else min(step, self._workers_since)
                    cadence = self._rising_workers if self._workers.rising else self._calm_workers
                    self._slow[name] = (probe, cadence)
                cadence.done(step, self._workers_since if name == "workers" and "workers/private" in readings else 0)
        self._workers_bytes = readings.get("workers/private", self._workers_bytes)
        return readings

    def read_all(self) -> Readings:
        """The slow gauges, whatever they cost."""
        readings: Readings = {}
        for name, (probe, _) in self._slow.items():
            readings.update(self._try(_SUBJECTS[name], probe) or {})
        return readings

    def level_reader(self, memory: str) -> Callable[[], float]:
        """A function that another thread may call to read how much of a memory is in use."""
        if memory == "host":
            resident = host.Resident()
            return lambda: resident()["host/used"]
        device = self.devices[memory]
        return lambda: device.read()[f"{memory}/allocated"]

    def close(self) -> None:
        self._resident.close()

    def _read_workers(self) -> Readings:
        self._has_workers = self._has_workers or bool(workers.daemon_children())
        return self._workers()

    def _read_limits(self) -> Readings:
        for name, kind in devices.KINDS.items():
            for device in self._try(f"{name} memory", kind.in_use) or ():
                self.devices.setdefault(device.name, device)
        rooms = {name: self._try(f"the limit of {name}", device.room) for name, device in self.devices.items()}
        rooms["host"] = self._try("the host's limit", limits.host_room)
        now = self.read()
        for memory, room in rooms.items():
            if room and f"{memory}/used" in now:
                self._ceilings[memory] = (room.limit, now[f"{memory}/used"] + room.free)
            elif memory in self._memory_limit or memory.partition(":")[0] in self._memory_limit:
                self._ceilings.setdefault(memory, (float("inf"), float("inf")))
        return {}

    def _try(self, subject: str, probe: Callable[[], T]) -> T | None:
        if subject in self.missing:
            return None
        try:
            return probe()
        except Exception as error:
            pass_on_signals(error)
            # Being out of descriptors or memory passes, and is when the readings matter most.
            if not isinstance(error, MemoryError) and getattr(error, "errno", None) not in _PASSING:
                self.missing.append(subject)
            expected = isinstance(error, MissingReading)
            reason = str(error) if expected else f"{type(error).__name__}: {error}"
            # One cause, such as a hidden /proc, is told once. The last line lists all that it has cost.
            self._faults.report(
                subject if expected else f"probe {type(error).__name__}",
                f"cannot read {subject} ({reason}), so that reading is missing",
            )
            return None
