"""All the gauges of a run: their trends per phase and across epochs, and the forecast for each memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from leakcb.detection.forecast import SOON_STEPS, Forecast, forecast
from leakcb.detection.series import Position
from leakcb.detection.step_peak import StepPeak
from leakcb.detection.trend import Growth, Surge, Trend
from leakcb.model.sizes import MIB

# The gauges that are judged, by the last part of their name, with the least rise that counts.
_LEAST = {"used": MIB, "live_heap": MIB, "allocated": MIB, "largest": MIB, "files": 16, "threads": 16}
_EPOCH_FLOORS = 4
_MAX_PHASES = 8
_TURNOVERS = 12


class Curves:
    def __init__(self, scale: float = 1.0) -> None:
        """`scale` shrinks the least rise that counts, for a run that is short on purpose."""
        self._scale = scale
        self.latest: dict[str, float] = {}
        self._trends: dict[str, dict[str, Trend]] = {}
        self._surges: dict[str, Surge] = {}
        self._epoch_floors: dict[str, list[tuple[int, float]]] = {}
        self.peaks: dict[str, StepPeak] = {}
        self._turnovers: dict[str, deque[float]] = {}
        """By device: the bytes that were allocated per step, at the last few samples."""
        self._phase = "train"
        self.step = 0
        self._pace_marks: list[Position] = []
        self.seconds_per_step = 0.0
        self.worker_generation = 0

    def add(self, moment: Position, readings: Mapping[str, float]) -> None:
        self._follow_steps(moment, readings)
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
            if kind in ("used", "allocated"):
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
        return [gauge.rpartition("/")[0] for gauge in self._surges if gauge.endswith("/used")]

    def surging(self, rises: int = Surge.RISES) -> list[str]:
        """The memories that their last few rises would fill within a few dozen steps."""
        return [memory for memory in self.memories() if any(self._surge(each, rises) for each in _footprints(memory))]

    def stirring(self) -> bool:
        """Whether a footprint has just risen twice to a new high: too little to judge, but worth closer readings."""
        return any((growth := surge.growth(2)) and growth.size >= MIB / 8 for surge in self._surges.values())

    def footprint_growth(self, memory: str) -> Growth | None:
        growths = []
        for gauge in _footprints(memory):
            surge, trend = self._surge(gauge, Surge.RISES), self.growth(gauge)
            # A surge has the latest rate, and a trend knows when the growth began.
            growths.append(
                Growth(surge.rate, trend.since, max(trend.size, surge.size)) if surge and trend else surge or trend
            )
        return max(filter(None, growths), key=lambda growth: growth.rate, default=None)

    def recent_growth(self, memory: str, rises: int = 2) -> Growth | None:
        """On any evidence at all, down to that many rises in a row."""
        surges = [self._surges[gauge] for gauge in _footprints(memory) if gauge in self._surges]
        recent = (surge.growth(count) for count in (Surge.RISES, rises) for surge in surges)
        return self.footprint_growth(memory) or next(filter(None, recent), None)

    def hidden_peaks(self, share: float) -> list[str]:
        """The growing memories in which a step's peak is unknown, and could take that share of what is free."""
        hidden = []
        for memory, peak in self.peaks.items():
            turnover = max(self._turnovers.get(memory) or [float("inf")])
            # Only a device's mark can have been reset by the user.
            most = turnover if memory != "host" and not peak.hidden_room else min(turnover, peak.hidden_room)
            if not peak.known and most > share * (self.headroom(memory) or float("inf")):
                growth = self.recent_growth(memory, rises=3)
                hidden += [memory] if growth and growth.size >= MIB else []
        return hidden

    def shapes_vary(self) -> bool | None:
        """Whether the steps on a device allocate ever different amounts; None if no device tells."""
        return any(len(set(each)) > _TURNOVERS // 3 for each in self._turnovers.values()) if self._turnovers else None

    def headroom(self, memory: str) -> float | None:
        """What growth can still take. A step's peak needs its share, and can reuse the free parts of split blocks."""
        memory = "host" if memory == "workers" else memory
        free, peak = self.latest.get(f"{memory}/free"), self.peaks.get(memory)
        if free is None:
            return None
        return free + self.latest.get(f"{memory}/stranded", 0) - (peak.height if peak else 0)

    def forecast(self, memory: str, others_rate: float = 0.0) -> Forecast | None:
        """`others_rate` is the growth per step of other ranks that share the host."""
        free = self.headroom(memory)
        if memory == "handles":
            growth = self.growth("handles/files")
        elif memory in ("host", "workers"):
            own, workers = self.footprint_growth("host"), self.worker_growth()
            parts = [growth for growth in (own, workers) if growth]
            rate, size = sum(part.rate for part in parts) + others_rate, sum(part.size for part in parts)
            growth = Growth(rate, 0, size) if parts else None
        else:
            growth, live = self.footprint_growth(memory), self.recent_growth_of(f"{memory}/allocated")
            if growth and live and free is not None:
                # What the growth itself has stranded, the step cannot reuse.
                lost = growth.size * max(0.0, 1 - live.rate / growth.rate)
                free -= min(lost, self.latest.get(f"{memory}/stranded", 0))
        if growth is None or free is None:
            return None
        peak = self.peaks.get("host" if memory == "workers" else memory)
        factor = 1 + (peak.rate if peak else 0) / growth.rate
        return forecast(Growth(growth.rate * factor, 0, growth.size * factor), free, self.seconds_per_step)

    def recent_growth_of(self, gauge: str) -> Growth | None:
        return self.growth(gauge) or (self._surges[gauge].growth() if gauge in self._surges else None)

    def forecast_at(self, memory: str, rate: float, size: float) -> Forecast | None:
        """For a holder that grows while the footprint does not yet, because it refills freed memory."""
        free = self.headroom(memory)
        return forecast(Growth(rate, 0, size), free, self.seconds_per_step) if rate > 0 and free is not None else None

    def worker_growth(self) -> Growth | None:
        growth = self.growth("workers/largest")
        if growth is None:
            return None
        scale = max(1.0, self.latest["workers/private"] / max(1.0, self.latest["workers/largest"]))
        return Growth(growth.rate * scale, growth.since, growth.size * scale)

    def _follow_steps(self, moment: Position, readings: Mapping[str, float]) -> None:
        for gauge, value in readings.items():
            memory, _, kind = gauge.rpartition("/")
            if kind == "high_water":
                on_host = readings.get("host/used", 0) + readings.get("host/mapped_files", 0)
                level = readings.get(f"{memory}/allocated", on_host)
                (self.peaks.get(memory) or self.peaks.setdefault(memory, StepPeak())).add(moment.step, level, value)
            elif (
                kind == "turnover" and gauge in self.latest and moment.phase == self._phase and moment.step > self.step
            ):
                per_step = (value - self.latest[gauge]) / (moment.step - self.step)
                self._turnovers.setdefault(memory, deque(maxlen=_TURNOVERS)).append(per_step)

    def _surge(self, gauge: str, rises: int) -> Growth | None:
        surge, free = self._surges.get(gauge), self.headroom(gauge.rpartition("/")[0])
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

    def _time(self, moment: Position) -> None:
        """The pace over the last half of the run or so, which leaves warm-up behind."""
        marks = self._pace_marks
        if not marks or moment.step >= 1.5 * marks[-1].step:
            marks[:] = [*marks[-1:], moment]
        if moment.step > marks[0].step:
            self.seconds_per_step = (moment.time - marks[0].time) / (moment.step - marks[0].step)


def _footprints(memory: str) -> tuple[str, str]:
    """A device's `used` rises in stairs as blocks are split, so its `allocated` may show growth sooner."""
    return f"{memory}/used", f"{memory}/allocated"
