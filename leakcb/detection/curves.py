"""All the gauges of a run: their trends per phase and across epochs, and the forecast for each memory."""

from __future__ import annotations

from collections.abc import Mapping

from leakcb.detection.forecast import SOON_STEPS, Forecast, forecast
from leakcb.detection.series import Moment
from leakcb.detection.trend import Growth, Surge, Trend
from leakcb.sizes import MIB

# The gauges that are judged, by the last part of their name, with the least rise that counts.
_LEAST = {"used": MIB, "live_heap": MIB, "allocated": MIB, "largest": MIB, "files": 16, "threads": 16}
_EPOCH_FLOORS = 4
_MAX_PHASES = 8


class Curves:
    def __init__(self, scale: float = 1.0) -> None:
        """`scale` shrinks the least rise that counts, for a run that is short on purpose."""
        self._scale = scale
        self.latest: dict[str, float] = {}
        self._trends: dict[str, dict[str, Trend]] = {}
        self._surges: dict[str, Surge] = {}
        self._epoch_floors: dict[str, list[tuple[int, float]]] = {}
        self._phase = "train"
        self.step = 0
        self._pace_marks: list[Moment] = []
        self.seconds_per_step = 0.0
        self.worker_generation = 0

    def add(self, moment: Moment, readings: Mapping[str, float]) -> None:
        self._phase, self.step = moment.phase, moment.step
        self._time(moment)
        for gauge, value in readings.items():
            kind = gauge.rpartition("/")[2]
            if kind not in _LEAST:
                continue
            if kind == "largest" and readings.get("workers/replaced"):
                self._trends.pop(gauge, None)
                self.worker_generation += 1
            phases = self._trends.setdefault(gauge, {})
            if moment.phase not in phases and len(phases) < _MAX_PHASES:
                phases[moment.phase] = Trend(_LEAST[kind] * self._scale, smooth=kind == "largest")
            if trend := phases.get(moment.phase):
                trend.add(moment.step, value)
            if kind == "used":
                (self._surges.get(gauge) or self._surges.setdefault(gauge, Surge())).add(moment.step, value)
            if moment.boundary:
                self._epoch_floors[gauge] = [*self._epoch_floors.get(gauge, ()), (moment.step, value)][-_EPOCH_FLOORS:]
        self.latest.update(readings)

    def growth(self, gauge: str) -> Growth | None:
        phases = self._trends.get(gauge, {})
        # While a run trains, the other phases show its growth too, but only in jumps.
        train = phases.get("train")
        if train and (growth := train.growth):
            return growth
        if self._phase != "train" and (trend := phases.get(self._phase)) and (growth := trend.growth):
            return growth
        return self._across_epochs(gauge)

    def growing(self) -> dict[str, Growth]:
        return {gauge: growth for gauge in self._trends if (growth := self.growth(gauge))}

    def memories(self) -> list[str]:
        return [gauge.rpartition("/")[0] for gauge in self._surges]

    def surging(self, rises: int = Surge.RISES) -> list[str]:
        """The memories that their last few rises would fill within a few dozen steps."""
        return [memory for memory in self.memories() if self._surge(memory, rises)]

    def stirring(self) -> bool:
        """Whether a footprint has just risen twice to a new high: too little to judge, but worth closer readings."""
        return any((growth := surge.growth(2)) and growth.size >= MIB / 8 for surge in self._surges.values())

    def footprint_growth(self, memory: str) -> Growth | None:
        return self._surge(memory, Surge.RISES) or self.growth(f"{memory}/used")

    def recent_growth(self, memory: str) -> Growth | None:
        """On any evidence at all, for when memory has run out."""
        surge = self._surges.get(f"{memory}/used")
        return self.growth(f"{memory}/used") or (surge.growth() or surge.growth(2) if surge else None)

    def forecast(self, memory: str, others_rate: float = 0.0) -> Forecast | None:
        """`others_rate` is the growth per step of other ranks that share the host."""
        latest = self.latest
        if memory == "handles":
            growth, free = self.growth("handles/files"), latest.get("handles/free")
        elif memory in ("host", "workers"):
            own, workers = self.footprint_growth("host"), self.worker_growth()
            parts = [growth for growth in (own, workers) if growth]
            rate, size = sum(part.rate for part in parts) + others_rate, sum(part.size for part in parts)
            growth, free = Growth(rate, 0, size) if parts else None, self._headroom("host")
        else:
            growth, free = self.footprint_growth(memory), self._headroom(memory)
        return forecast(growth, free, self.seconds_per_step) if growth and free is not None else None

    def forecast_at(self, memory: str, rate: float, size: float) -> Forecast | None:
        """For a holder that grows while the footprint does not yet, because it refills freed memory."""
        free = self._headroom("host" if memory == "workers" else memory)
        return forecast(Growth(rate, 0, size), free, self.seconds_per_step) if rate > 0 and free is not None else None

    def worker_growth(self) -> Growth | None:
        growth = self.growth("workers/largest")
        if growth is None:
            return None
        scale = max(1.0, self.latest["workers/private"] / max(1.0, self.latest["workers/largest"]))
        return Growth(growth.rate * scale, growth.since, growth.size * scale)

    def _headroom(self, memory: str) -> float | None:
        free = self.latest.get(f"{memory}/free")
        return None if free is None else free - self.latest.get(f"{memory}/spike", 0)

    def _surge(self, memory: str, rises: int) -> Growth | None:
        surge, free = self._surges.get(f"{memory}/used"), self._headroom(memory)
        growth = surge.growth(rises) if surge and free is not None else None
        return growth if growth and free is not None and free < 2 * SOON_STEPS * growth.rate else None

    def _across_epochs(self, gauge: str) -> Growth | None:
        floors = self._epoch_floors.get(gauge, [])
        if len(floors) < _EPOCH_FLOORS or gauge == "workers/largest":
            return None
        rises = [floors[i + 1][1] - floors[i][1] for i in range(len(floors) - 1)]
        size, span = sum(rises), floors[-1][0] - floors[0][0]
        stale = self.step - floors[-1][0] > span
        if stale or size < (len(rises) if gauge.startswith("handles") else MIB) or min(rises) < size / len(rises) / 2:
            return None
        return Growth(size / span, floors[0][0], size)

    def _time(self, moment: Moment) -> None:
        """The pace over the last half of the run or so, which leaves warm-up behind."""
        marks = self._pace_marks
        if not marks or moment.step >= 1.5 * marks[-1].step:
            marks[:] = [*marks[-1:], moment]
        if moment.step > marks[0].step:
            self.seconds_per_step = (moment.time - marks[0].time) / (moment.step - marks[0].step)
