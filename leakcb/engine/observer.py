"""The first half of the loop: sample, detect and diagnose. It returns alarms, and acts on none."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from leakcb.detection.closeness import Response
from leakcb.detection.curves import Curves
from leakcb.detection.forecast import NOTABLE_RATIO, Forecast, Forecaster
from leakcb.detection.growth import Growth, speed_up
from leakcb.engine.finding_tracker import TrackedFinding
from leakcb.engine.guard import Guard
from leakcb.engine.hidden_peaks import HiddenPeaks
from leakcb.engine.limit_alarms import LimitAlarms, culprit
from leakcb.engine.loop import Loop
from leakcb.engine.progress import Progress
from leakcb.engine.run import Run
from leakcb.engine.schedule import Schedule
from leakcb.leaks import remainder, thresholds
from leakcb.leaks.inspector import Inspector, Result
from leakcb.leaks.verdict import Suspect, Verdict
from leakcb.model.findings import place
from leakcb.model.gauges import HANDLES, HOST, WORKERS, Memory, Readings
from leakcb.model.position import Position, RunLength
from leakcb.oom.batches import BatchShapes
from leakcb.oom.explanation import Explanation, explain
from leakcb.oom.failure_state import Past
from leakcb.oom.first_step import FirstStep
from leakcb.policy.actions.base import ONLY_WARNS, Alarm
from leakcb.support.time_budget import NEVER, Throttle

# What this work usually costs, in seconds.
_SAMPLE, _INSPECTION, _LINE_WATCH = 1e-4, 0.01, 0.05
# The record gets a sample at least this often.
_LONGEST_SLEEP_SECONDS = 1.0
# Whatever the budget says, the next sample comes within this share of the steps that are left before the limit.
_SHARE_OF_FORECAST = 1 / 4
# The first epochs' boundaries get a reading of the heap, since growth by the epoch shows in few floors.
_EPOCHS_READ_CLOSELY = 8
# Gauges can confirm growth of this size, by showing this share of it.
_CONFIRMABLE, _CONFIRMING_SHARE = 2 * thresholds.LEAST_SIZE, 0.4
# Growth is over once the gauges have been level for this share of its life.
_LEVEL_SHARE = 1 / 5


class Observer:
    """Owns a stage's curves and its latest inspection."""

    def __init__(self, run: Run, loop: Loop, progress: Progress) -> None:
        self._run, self._loop, self._progress = run, loop, progress
        self.curves = Curves(loop.scale)
        self.forecaster = Forecaster(self.curves)
        self.result = Result(progress.at, [], complete=True)
        """The latest inspection that has found something or was complete."""
        stacks = any(run.policy.lists(trigger, "snapshot") for trigger in run.policy.actions)
        self._inspector = Inspector(self.curves, run.policy.ignore, run.errors, scale=loop.scale, stacks=stacks)
        self._hidden_peaks = HiddenPeaks(run.sampler, self._inspector.history)
        self._limits = LimitAlarms(self.curves, run.policy.pressure_at, run.policy.oom_soon_at)
        stops = run.policy.lists("oom_soon", "abort")
        self._guard = Guard(run, loop, self.curves, progress) if stops else None
        self._batches = BatchShapes()
        self._first_step: FirstStep | None = FirstStep(run.sampler.read_devices())
        self._schedule = Schedule(run.budgets, loop.inspect_every)
        self._throttle = Throttle(run.clock, _SAMPLE, 0.0008, gap=1, thinning=128)
        self._neighbours_rate, self._stirring, self._latest_sample = 0.0, False, NEVER

    @property
    def is_urgent(self) -> bool:
        """Whether memory is filling so fast that no reading may be out of date."""
        return self._guard is not None and self._guard.urgent

    def observe(self, at: Position, neighbours: tuple[float, float]) -> list[Alarm] | None:
        """None if no sample was due. `neighbours` are the other local ranks' host bytes, and their growth per step."""
        run, forecaster, schedule, guard = self._run, self.forecaster, self._schedule, self._guard
        self._poll_lines(at.step)
        suspicious = schedule.suspicious or self._stirring
        budget = run.budgets.for_readings(suspicious=suspicious)
        wanted = at.step >= self._latest_sample or schedule.is_due(at) or (at.boundary and budget.balance > 0)
        wanted |= guard is not None and guard.wants_sample(at)
        if not wanted and not self._throttle.is_due(at.step, budget):
            return None
        closely = at.boundary and at.epoch <= _EPOCHS_READ_CLOSELY
        readings = run.sampler.read_slow(at.step, suspicious=suspicious, inspecting=closely, urgent=self.is_urgent)
        cost = run.clock.stopwatch(_SAMPLE)
        readings.update(run.sampler.read(neighbours[0]))
        self.curves.add(at, readings)
        self._note_batch(at)
        self._neighbours_rate, self._stirring = neighbours[1], self.curves.is_stirring()
        schedule.notice(at, self.curves)
        alarms, forecasts = list(self._limits.pressure()), self._limits.forecasts(self._neighbours_rate)
        surging = forecaster.surging(rises=2)
        closely = surging or forecaster.surging(rises=1)
        self._hidden_peaks.update(self.curves)
        if guard:
            guard.note(at, neighbours[0])
        self._throttle.done(at.step, cost(), budget)
        if (surging and schedule.take_urgent()) or schedule.is_due(at):
            alarms += self._inspect(at, readings, urgent=surging and forecaster.surging())
        alarms += self._measured_alarms(at, guard) if guard else self._forecast_alarms(at, forecasts)
        alarms += self._first_step_alarms(at)
        gaps = (
            [1]
            if closely or self._hidden_peaks.running
            else [each.steps * _SHARE_OF_FORECAST for each in forecasts.values()]
        )
        self._latest_sample = at.step + max(1, int(min(gaps, default=NEVER)))
        return alarms

    def next_due(self) -> tuple[int, float]:
        """The step, and the time, at which there is work again."""
        budget = self._run.budgets.for_readings(suspicious=self._schedule.suspicious or self._stirring)
        step = min(self._throttle.due_step(budget), self._schedule.due_step, self._latest_sample)
        time = min(self._throttle.due_time, self._progress.at.time + _LONGEST_SLEEP_SECONDS)
        if self._guard:
            step = min(step, self._guard.due_step)
        return 0 if self._inspector.lines.running else step, time

    def conclude(self, at: Position, *, walk: bool) -> list[Alarm]:
        """Judge what is still growing at the last step. Teardown resolves nothing."""
        tracker, inspector = self._run.tracker, self._inspector
        self._poll_lines(at.step, stop=True)
        told = [entry.suspect.evidence.keys for entry in tracker.standing() if entry.finding.status == "leak"]

        def new_leaks(result: Result) -> list[Suspect]:
            leaks = (each for each in inspector.judge_at_end(result) if each.verdict is Verdict.LEAK)
            leaks = (each for each in leaks if not self._has_levelled_off(each, at))
            return [each for each in leaks if not any(keys & each.evidence.keys for keys in told)]

        candidates = new_leaks(self.result)
        leaks = [each for each in candidates if self._still_grows(each, at)]
        if walk and (candidates or self.result.pending):
            last = self._examine(at, {}, final=True)
            # A function that has returned took its variables with it. For those, the inspection before stands.
            unseen = [each for each in leaks if not (last.complete and last.could_see(each.evidence))]
            leaks = unseen + [each for each in new_leaks(last) if each.evidence.root]
        return _alarms(tracker.review(leaks, at, RunLength(), self._forecast, complete=False))

    def would_end_as_leak(self, suspect: Suspect) -> bool:
        at, leaks = self._progress.at, self._inspector.judge_at_end(self.result)
        is_leak = any(each.verdict is Verdict.LEAK and each.evidence.keys & suspect.evidence.keys for each in leaks)
        return is_leak and not self._has_levelled_off(suspect, at) and self._still_grows(suspect, at)

    def unexplained(self) -> dict[Memory, float]:
        """The bytes of growth that no finding and no excuse accounts for."""
        told = (entry.suspect.evidence for entry in self._run.tracker.entries if entry.seen)
        return remainder.unexplained(self.curves, self.result, told, self._loop.scale)

    def explain(self, error: BaseException, at: Position) -> tuple[Alarm, Explanation]:
        """Explain an out-of-memory error."""
        sampler = self._run.sampler
        self._poll_lines(at.step, stop=True)
        past = partial(self._past, at)
        result = explain(error, sampler.read_all(), sampler.devices, past, self._loop.seeds(), at.axis)
        return Alarm("oom", result.findings, result.memory, result.message), result

    def _past(self, at: Position, memory: Memory) -> Past:
        entries, growth = self._run.tracker.standing(memory), self.forecaster.recent_growth(memory)
        grown = max([growth.size if growth else 0, *(entry.suspect.size for entry in entries)])
        earlier = self._run.tracker.between_runs(memory)
        if (left_behind := sum(entry.suspect.size for entry in earlier)) > grown:
            entries, grown = earlier + entries, left_behind
        return Past(
            findings=tuple(entry.finding for entry in entries),
            advice=entries[0].suspect.evidence.advice if entries else None,
            grown=grown,
            phase=at.phase,
            train_steps=at.train_step,
            peak=self.curves.latest.get(memory.high_water, 0),
            batches=self._batches,
        )

    def host_use(self) -> tuple[float, float]:
        """This rank's bytes on the host, and their growth per step."""
        growths = (self.forecaster.footprint_growth(HOST), self.curves.worker_growth())
        used = self.curves.latest.get(HOST.used, 0) + self.curves.latest.get(WORKERS.private, 0)
        return used, sum(growth.rate for growth in growths if growth)

    def close(self) -> None:
        try:
            self._hidden_peaks.finish(self.curves)
        finally:
            self._inspector.close()

    def _first_step_alarms(self, at: Position) -> list[Alarm]:
        alarms = []
        if at.phase == "train" and (first_step := self._first_step):
            self._first_step = None
            with self._run.errors.contained("sizing the optimizer's state"):
                curves = self.curves
                warnings = first_step.check(curves.latest, curves.memories(), self._loop.seeds, resumed=at.axis > 1)
                alarms = [Alarm("oom_soon", (), memory, text, skips=ONLY_WARNS) for memory, text in warnings]
        return alarms

    def _note_batch(self, at: Position) -> None:
        if self._batches.is_due(at.step, at.phase):
            with self._run.errors.contained("noting the batch's shape"):
                self._batches.note(at.step, at.phase)

    def _inspect(self, at: Position, fresh: Readings, *, urgent: bool) -> list[Alarm]:
        budgets, tracker, budget = self._run.budgets, self._run.tracker, self._schedule.budget
        cost = self._run.clock.stopwatch(_INSPECTION)
        result = self._examine(at, fresh, urgent=urgent)
        # The first look at a growing holder reads its code, which is a cost of suspicion.
        budget = budgets.suspicion if result.pending and budgets.suspicion.balance > 0 else budget
        budget.charge(cost())
        self.result = result if result.complete or result.suspects else self.result
        news = tracker.review(result.suspects, at, self._run_length(), self._forecast, complete=result.complete)
        self._schedule.inspected(result, doubtful=tracker.doubtful and result.complete)
        self._inspector.lines.begin(at.step, allowed=budgets.suspicion.balance > 0)
        return _alarms(news)

    def _examine(self, at: Position, fresh: Readings, *, urgent: bool = False, final: bool = False) -> Result:
        if HOST.live_heap not in fresh or HANDLES.files not in fresh:
            more = self._run.sampler.read_slow(at.step, suspicious=self._schedule.suspicious, inspecting=True)
            more = {gauge: value for gauge, value in more.items() if gauge not in fresh}
            fresh = {**fresh, **more}
            if not final:
                self.curves.add(replace(at, boundary=False), more)
        # An old reading of the heap would make its growth seem to have paused.
        latest = {
            gauge: value for gauge, value in self.curves.latest.items() if gauge not in (HOST.live_heap, HOST.slack)
        }
        at = replace(at, readings={**latest, **fresh})
        return self._inspector.look(at, self._run_length(), self._loop.seeds(), urgent=urgent, final=final)

    def _forecast_alarms(self, at: Position, forecasts: dict[Memory, Forecast]) -> list[Alarm]:
        """`oom_soon` for a policy that stops nothing, and can be told early."""
        alarms, tracker, limits = [], self._run.tracker, self._limits
        in_pass = None if at.phase == "train" or not forecasts else self._run_length().phase_steps_left
        for memory, forecast in forecasts.items():
            if not forecast.soon and forecast.allows(in_pass) is not False:
                continue
            run_length = self._run_length()
            leaks = [entry.suspect for entry in tracker.standing(memory) if entry.finding.status == "leak"]
            leaks = [replace(each, verdict=Verdict.LEAK) for each in leaks]
            fatal = limits.is_fatal(memory, forecast, leaks + self.result.suspects, at, run_length)
            if fatal and not tracker.standing(memory) and self.result.at.step < at.step:
                alarms += self._inspect(at, {}, urgent=True)
                fatal = limits.is_fatal(memory, forecast, self.result.suspects, at, run_length)
            if fatal:
                alarms += self._oom_soon(at, memory, limits.growth(memory), forecast)
                limits.warned(memory)
        return alarms

    def _measured_alarms(self, at: Position, guard: Guard) -> list[Alarm]:
        """`oom_soon` for a policy that stops the run, which no forecast is reason enough for."""
        alarms = []
        dangers = guard.dangers(at, self.result.suspects)
        # An inspection names the holder, and may find a bound that it will reach in time.
        if any(each.response is Response.STOP for each in dangers.values()) and self.result.at.step < at.step:
            alarms += self._inspect(at, {}, urgent=True)
            dangers = guard.dangers(at, self.result.suspects)
        for memory, danger in dangers.items():
            skips, pace = guard.act(memory, danger, at), danger.pace
            if danger.response is Response.SAVE:
                text = f"{_name(memory)} may soon be too full for a step or a save, so the run is saved and goes on"
                alarms.append(Alarm("oom_soon", (), memory, text, skips=skips))
                continue
            steps = danger.left / pace.rate
            share = danger.size / (danger.size + danger.left)
            forecast = Forecast(steps, steps * self.curves.seconds_per_step, share, rate=pace.rate)
            alarms += self._oom_soon(at, memory, Growth(pace.rate, pace.since, danger.size), forecast, skips)
        return alarms

    def _oom_soon(
        self, at: Position, memory: Memory, growth: Growth, forecast: Forecast, skips: tuple[str, ...] = ()
    ) -> list[Alarm]:
        alarms, tracker, run_length = [], self._run.tracker, self._run_length()
        if not tracker.standing(memory):
            suspect = culprit(memory, growth, self.result.suspects, at)
            alarms += _alarms(tracker.enter(suspect, "growing", at, run_length, forecast))
        entries = tracker.retell(memory, at, run_length, partial(self._sooner, memory, forecast))
        # Growth that is already told as that of earlier runs has no finding in this stage.
        text = "" if entries else f"{_name(memory)} will run out in about {forecast.steps:,.0f} steps"
        return [*alarms, Alarm("oom_soon", tuple(entry.finding for entry in entries), memory, text, skips=skips)]

    def _forecast(self, suspect: Suspect) -> Forecast | None:
        return self._sooner(suspect.memory, self.forecaster.forecast(suspect.memory, self._neighbours_rate), suspect)

    def _sooner(self, memory: Memory, whole: Forecast | None, suspect: Suspect) -> Forecast | None:
        """The whole memory's forecast, or the suspect's own if that is notably sooner."""
        evidence, expected_end = suspect.evidence, suspect.evidence.behaviour.expected_end
        rate = evidence.rates.get(memory, 0)
        # A holder's own sizes show that it speeds up sooner than a noisy gauge does. A known end rules that out.
        share = rate / (sum(evidence.rates.values()) or 1)
        has_end = expected_end is not None and (expected_end.firm or expected_end.steps is not None)
        faster = None if has_end else speed_up([(step, share * size) for step, size in evidence.sizes])
        alone = self.forecaster.forecast_at(memory, rate, rate * evidence.steps, faster)
        # The footprint lags behind a holder that refills freed memory, but only while that lasts.
        return whole if whole and not (alone and whole.steps > NOTABLE_RATIO * alone.steps) else alone

    def _run_length(self) -> RunLength:
        return self._progress.run_length(self._loop)

    def _still_grows(self, suspect: Suspect, at: Position) -> bool:
        """By the gauges since the last inspection, unless too little time has passed for them to show it."""
        before, latest = self.result.at, self.curves.latest
        expected = suspect.rate * (self.curves.step - before.step)
        resting = suspect.evidence.trains and at.phase != "train"
        if expected < _CONFIRMABLE or suspect.memory in (WORKERS, HANDLES) or resting:
            return True
        gauges = [gauge for gauge in suspect.memory.live if gauge in before.readings]
        return not gauges or any(
            latest[gauge] - before.readings[gauge] > _CONFIRMING_SHARE * expected for gauge in gauges
        )

    def _has_levelled_off(self, suspect: Suspect, at: Position) -> bool:
        """Inspections may be far apart, so a holder that is larger than at the last one can have stopped long ago."""
        evidence = suspect.evidence
        steps = max(_LEVEL_SHARE * (at.step - evidence.since.step), _CONFIRMABLE / (suspect.rate or 1))
        phase = "train" if evidence.trains else at.phase
        return not evidence.behaviour.never_intended and self.curves.has_levelled_off(suspect.memory, phase, steps)

    def _poll_lines(self, step: int, *, stop: bool = False) -> None:
        if self._inspector.lines.running:
            seconds = self._inspector.lines.poll(step, stop=stop)
            self._run.budgets.suspicion.charge(self._run.clock.cost(seconds, _LINE_WATCH))


def _alarms(news: list[TrackedFinding]) -> list[Alarm]:
    return [Alarm(entry.finding.status, (entry.finding,)) for entry in news]


def _name(memory: Memory) -> str:
    return "the table of file descriptors" if memory == HANDLES else f"memory {place(memory)}"
