"""The first half of a step's work: sample, detect, inspect and judge. It returns alarms, and acts on none."""

from __future__ import annotations

from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecast, Forecaster
from leakcb.engine.guard import Guard
from leakcb.engine.hidden_peaks import HiddenPeaks
from leakcb.engine.inspections import Inspections
from leakcb.engine.limit_alarms import LimitAlarms
from leakcb.engine.loop import Loop
from leakcb.engine.progress import Progress
from leakcb.engine.run import Run
from leakcb.model.gauges import HOST, WORKERS, Memory, Readings
from leakcb.model.position import Position
from leakcb.oom.batches import BatchShapes
from leakcb.policy.actions.base import Alarm
from leakcb.support.time_budget import NEVER, SAMPLE, Budget

# The record gets a sample at least this often.
_LONGEST_SLEEP_SECONDS = 1.0
# Whatever the budget says, the next sample comes within this share of the steps that are left before the limit.
_SHARE_OF_FORECAST = 1 / 4
# Each epoch gives only one reading of growth by the epoch, so the heap is read at each of the first boundaries.
_EPOCHS_READ_CLOSELY = 8
# These steps each get a sample on any machine, as an out-of-memory error is explained by the batches before it.
_FIRST_STEPS = 4
# While inspections are put off, the samples only have to show whether memory rises.
_GAP_WHILE_POSTPONED = 4


class Observer:
    """Owns a stage's curves, and decides when they get a sample."""

    def __init__(self, run: Run, loop: Loop, progress: Progress) -> None:
        self._run = run
        self._progress = progress
        self.curves = Curves(loop.scale)
        self.forecaster = Forecaster(self.curves)
        self.batches = BatchShapes()
        self.inspections = Inspections(run, loop, progress, self.curves, self.forecaster)
        self._schedule = self.inspections.schedule
        self._hidden_peaks = HiddenPeaks(run.sampler, self.inspections.inspector.history)
        self._limits = LimitAlarms(run, loop, progress, self.forecaster, self.inspections)
        self._guard = Guard(run, loop, self.curves, progress) if run.policy.lists("oom_soon", "abort") else None
        self._throttle = run.budgets.throttle(SAMPLE)
        self._may_be_growing = False
        self._deadline = 0
        """The step that needs a sample, whatever the budget says."""

    @property
    def is_urgent(self) -> bool:
        """Whether memory is filling so fast that no reading may be out of date."""
        return self._guard is not None and self._guard.urgent

    def observe(self, at: Position, neighbours: tuple[float, float]) -> list[Alarm] | None:
        """None if no sample was due. `neighbours` are the other local ranks' host bytes, and their growth per step."""
        self.inspections.poll_line_watch(at.step)
        budget = self._budget()
        if not self._needs_sample(at, budget):
            return None
        neighbours_bytes, self.forecaster.neighbours_rate = neighbours

        # Sample. The slow probes pay for themselves.
        is_first = self.curves.step == 0
        closely = is_first or (at.boundary and at.epoch <= _EPOCHS_READ_CLOSELY)
        readings = self._run.sampler.read_slow(at.step, budget, inspecting=closely, urgent=is_first or self.is_urgent)
        cost = self._run.clock.stopwatch(SAMPLE.usual_seconds)
        readings.update(self._run.sampler.read(neighbours_bytes))

        # Detect.
        self._detect(at, readings, neighbours_bytes)
        alarms = self._limits.pressure()
        forecasts = self._limits.forecasts()
        surging = self.forecaster.surging(rises=2)
        self._deadline = at.step + self._longest_gap(forecasts, surging=surging)
        self._throttle.done(at.step, cost(), budget)
        if self._schedule.is_postponed:
            self._throttle.put_off(_GAP_WHILE_POSTPONED)
        else:
            self._note_batch(at)

        # Inspect, and judge what grows.
        if (surging and self._schedule.take_urgent()) or self._schedule.is_due(at):
            alarms += self.inspections.inspect(at, readings, urgent=surging and self.forecaster.surging())

        # Judge whether it will fit.
        if self._guard:
            alarms += self._limits.oom_soon_by_guard(at, self._guard)
        else:
            alarms += self._limits.oom_soon_by_forecast(at, forecasts)
        return alarms + self._limits.oom_soon_at_first_step(at)

    def next_due(self) -> tuple[int, float]:
        """The step, and the time, at which there is work again."""
        budget = self._budget()
        step = min(self._throttle.due_step(budget), self._schedule.due_step, self._deadline)
        if self._guard:
            step = min(step, self._guard.due_step)
        if self.inspections.inspector.lines.running:
            step = 0
        return step, min(self._throttle.due_time(budget), self._progress.at.time + _LONGEST_SLEEP_SECONDS)

    def host_use(self) -> tuple[float, float]:
        """This rank's bytes on the host, and their growth per step."""
        used = self.curves.latest.get(HOST.used, 0) + self.curves.latest.get(WORKERS.private, 0)
        growths = (self.forecaster.footprint_growth(HOST), self.curves.worker_growth())
        return used, sum(growth.rate for growth in growths if growth)

    def close(self) -> None:
        try:
            self._hidden_peaks.finish(self.curves)
        finally:
            self.inspections.inspector.close()

    def _budget(self) -> Budget:
        return Budget.INVESTIGATION if self._schedule.investigating or self._may_be_growing else Budget.ROUTINE

    def _needs_sample(self, at: Position, budget: Budget) -> bool:
        # The guard comes first, since asking it also tells whether the sample is urgent.
        if self._guard and self._guard.wants_sample(at):
            return True
        if at.step >= self._deadline or self._throttle.is_due(at.step, budget) or self._schedule.is_due(at):
            return True
        return at.boundary and self._throttle.can_afford(budget)

    def _note_batch(self, at: Position) -> None:
        if self.batches.is_due(at.step, at.phase):
            with self._run.errors.contained("noting the batch's shape"):
                self.batches.note(at.step, at.phase)

    def _detect(self, at: Position, readings: Readings, neighbours_bytes: float) -> None:
        self.curves.add(at, readings)
        rising = self.curves.rising_memories()
        self._may_be_growing = any(not self._schedule.explained(memory, steps=1) for memory in rising)
        self._schedule.notice(at, self.curves)
        self._hidden_peaks.update(self.curves)
        if self._guard:
            self._guard.note(at, neighbours_bytes)

    def _longest_gap(self, forecasts: dict[Memory, Forecast], *, surging: bool) -> int:
        is_early = self.curves.step < _FIRST_STEPS and not self._schedule.is_postponed
        if is_early or surging or self.forecaster.surging(rises=1) or self._hidden_peaks.running:
            return 1
        steps_left = min((forecast.steps for forecast in forecasts.values()), default=NEVER)
        return max(1, int(steps_left * _SHARE_OF_FORECAST))
