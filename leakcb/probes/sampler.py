"""Reads each probe as often as its cost allows, and works out what is free in each memory."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping

from leakcb.faults import Faults, pass_on_signals
from leakcb.probes import devices, handles, host, limits
from leakcb.probes.workers import Workers
from leakcb.ration import Cadence, Ration

Readings = dict[str, float]
_PASSING = (errno.ENOMEM, errno.ENFILE, errno.EMFILE)


class Sampler:
    def __init__(self, memory_limit: Mapping[str, int], faults: Faults) -> None:
        self._memory_limit, self._faults = memory_limit, faults
        self._resident = host.Resident()
        self.devices: dict[str, devices.Device] = {}
        self.neighbours_bytes = 0.0
        """What other ranks on this host use; they share `memory_limit`."""
        self._workers_bytes = 0.0
        # By memory: its limit, and the most that this process's use can reach.
        self._ceilings: dict[str, tuple[float, float]] = {}
        self._broken: set[str] = set()
        self._workers, self._workers_since = Workers(), 0
        self._calm_workers = Cadence(0.0004, 0.12, gap=6, thinning=2)
        self._rising_workers = Cadence(0.0006, 1.5, gap=3, thinning=16)
        self._slow: dict[str, tuple[Callable[[], Readings], Cadence]] = {
            "heap": (host.read_heap, Cadence(0.0006, 0.08, gap=1, thinning=96)),
            "workers": (self._workers, self._calm_workers),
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
        readings = self._try("host", self._resident)
        for name, device in self.devices.items():
            readings.update(self._try(name, device.read))
        for memory, (limit, ceiling) in self._ceilings.items():
            if (used := readings.get(f"{memory}/used")) is None:
                continue
            free = ceiling - used
            chosen = self._memory_limit.get(memory) or self._memory_limit.get(memory.partition(":")[0])
            others = self._workers_bytes + self.neighbours_bytes if memory == "host" else 0
            if chosen and chosen - used - others < free:
                limit, free = chosen, chosen - used - others
            readings[f"{memory}/limit"], readings[f"{memory}/free"] = limit, max(0.0, free)
        return readings

    def read_slow(self, step: int, now: float, *, forced: tuple[str, ...] = ()) -> Readings:
        """The gauges that are due. A `forced` probe may go a little into debt."""
        readings: Readings = {}
        for name, (probe, cadence) in self._slow.items():
            if cadence.due(step, now) or (name in forced and cadence.ration.balance(now) > -0.3):
                with cadence.ration.spending():
                    readings.update(self._try(name, probe))
                if name == "workers":
                    self._workers_since = step if readings.get("workers/replaced") else min(step, self._workers_since)
                    cadence = self._rising_workers if self._workers.rising else self._calm_workers
                    self._slow[name] = (probe, cadence)
                cadence.done(step, self._workers_since if name == "workers" and "workers/private" in readings else 0)
        self._workers_bytes = readings.get("workers/private", self._workers_bytes)
        return readings

    def read_all(self) -> Readings:
        """The slow gauges, whatever they cost."""
        return {
            gauge: value for name, (probe, _) in self._slow.items() for gauge, value in self._try(name, probe).items()
        }

    def close(self) -> None:
        self._resident.close()

    def _read_limits(self) -> Readings:
        if "host" in self._memory_limit:  # it holds even where the real limit cannot be read
            self._ceilings.setdefault("host", (float("inf"), float("inf")))
        for name in devices.in_use():
            self.devices.setdefault(name, devices.Device(name))
        now = self.read()
        for name, device in self.devices.items():
            if f"{name}/used" in now:
                free, limit = device.room() or (float("inf"), float("inf"))
                if limit < float("inf") or name in self._memory_limit:
                    self._ceilings[name] = (limit, now[f"{name}/used"] + free)
        room = limits.host_room()
        self._ceilings["host"] = (room.limit, now.get("host/used", 0) + room.free)
        return devices.read_pinned()

    def _try(self, name: str, probe: Callable[[], Readings]) -> Readings:
        if name in self._broken:
            return {}
        try:
            return probe()
        except Exception as error:
            pass_on_signals(error)
            # Being out of descriptors or memory passes, and is when the readings matter most.
            if not isinstance(error, MemoryError) and getattr(error, "errno", None) not in _PASSING:
                self._broken.add(name)
            self._faults.report("probe", f"cannot read the {name} probe ({type(error).__name__}: {error})")
            return {}
