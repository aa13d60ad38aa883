"""The loop, for one fit, test or plain loop: sample, detect, diagnose, act, report."""

from __future__ import annotations

import dataclasses
import time

from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecast
from leakcb.detection.series import Position
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.hidden_peaks import HiddenPeaks
from leakcb.diagnosis.inspector import Inspector
from leakcb.diagnosis.suspects import RunLength, Suspect, live_gauges
from leakcb.engine.finding_tracker import Entry, fits
from leakcb.engine.loop import Driver
from leakcb.engine.run import Run
from leakcb.engine.schedule import Schedule
from leakcb.model.sizes import MIB
from leakcb.policy.actions import Alarm
from leakcb.record import tensorboard
from leakcb.support.time_budget import Cadence

# Shorter epochs are counted together: outliving two of them would prove nothing.
_LEAST_EPOCH_STEPS = 8
_PRESSURE_RELIEF = 0.03
_HOLDERS_SECONDS = 10


class Stage:
    """`LeakMonitor.step` counts, and calls `sample` once `due_step` or `due_time` has come."""

    def __init__(self, run: Run, driver: Driver) -> None:
        self.run, self.driver = run, driver
        self.steps = self.train_steps = self.passes = self.due_step = 0
        self.phase = "train"
        self.due_time = 0.0
        self.curves = Curves()
        self.investigator = Inspector(run.policy.ignore, snapshots=run.policy_snapshots)
        self.hidden_peaks = HiddenPeaks(run.sampler, self.investigator.history)
        self.at = Position(0, time=time.perf_counter(), axis=run.axis)
        self._cadence = Cadence(0.001, 0.08, gap=1, thinning=128)
        self._schedule = Schedule(run.rations)
        self._epochs = self._epoch_ended_at = self._boundary_at = 0
        self._suspects: list[Suspect] = []
        self._warned_soon: set[str] = set()
        self._pressed: set[str] = set()
        self._holders_at = 0.0
        self._latest_sample = 1 << 62
        self._looked: tuple[int, dict[str, float]] = (0, {})
        self._first_axis = run.axis

    def epoch_end(self) -> None:
        if self.steps - self._epoch_ended_at >= _LEAST_EPOCH_STEPS:
            self._epochs, self._epoch_ended_at = self._epochs + 1, self.steps
            self._boundary_at = self.due_step = self.steps + 1

    def sample(self, phase: str) -> list[Alarm]:
        run, curves, step, now = self.run, self.curves, self.steps, time.perf_counter()
        boundary = step == self._boundary_at
        if boundary:
            run.journal.epoch(self.moment(phase).axis, self._epochs)
        if self.investigator.watching.running:
            run.rations.alert.charge(self.investigator.watching.poll(step))
        if (
            now < self.due_time
            and self._cadence.ration.balance(now) <= 0
            and not self.hidden_peaks.running
            and step < self._latest_sample
            and not self._schedule.wants(step, now, boundary and self._epochs < 100)
        ):
            self._plan_next()
            return []
        readings = run.sampler.read_slow(step, now, forced=("heap", "handles") if boundary and self._epochs < 9 else ())
        with self._cadence.ration.spending():
            readings.update(run.sampler.read())
            self.at = at = self.moment(phase, boundary=boundary)
            curves.add(at, readings)
            self._schedule.notice(at, curves)
            urgent = bool(curves.surging(rises=2))
            looks = self._schedule.due(at, urgent=urgent)
            alarms = self._pressure()
        with run.rations.alert.spending():
            self.hidden_peaks.update(curves)
        if looks:
            alarms += self.look(readings, urgent=bool(urgent and curves.surging()))
        with self._cadence.ration.spending():
            alarms += self._oom_soon()
            if alarms or run.journal.wants_sample(at.axis, now):
                self.report(forced=bool(alarms))
        self._cadence.done(step)
        if self._schedule.busy or curves.stirring():
            self._cadence.refill(run.rations.alert)
            run.sampler.refill(run.rations.alert)
        self._plan_next(at_once=urgent or bool(curves.surging(rises=1)))
        return alarms

    def look(self, fresh: dict[str, float], *, urgent: bool = False) -> list[Alarm]:
        run, ledger = self.run, self.run.ledger
        ration = self._schedule.ration
        with ration.spending(), run.faults.contained("diagnosis"):
            self._suspects = []
            self._suspects = self._investigate(fresh, urgent=urgent)
        at = self.at
        if run.rations.searches.balance(at.time) > 0:
            run.rations.searches.charge(self.investigator.search_seconds)
            ration.charge(-self.investigator.search_seconds)
        news = ledger.review(self._suspects, at, self.plan(), self._forecast)
        self._schedule.looked(at, self._suspects, pending=self.investigator.pending, doubtful=ledger.doubtful)
        self.investigator.watching.begin(at.step, allowed=run.rations.alert.balance(at.time) > 0)
        if news or at.time - self._holders_at > _HOLDERS_SECONDS:
            self._holders_at = at.time
            self.record_state(news)
        return [Alarm(entry.finding.status, (entry.finding,)) for entry in news]

    def conclude(self, *, walk: bool) -> list[Alarm]:
        """What is still growing at the last step is a leak. Teardown resolves nothing."""
        ledger = self.run.ledger
        self.at = self.moment(self.at.phase)
        self.investigator.watching.poll(self.steps, stop=True)
        still = [each for each in self._suspects if each.leak_at_end]
        still = [each for each in still if self._grew_since_look(each)]
        if walk and (self.investigator.pending or any(each.leak_at_end for each in self._suspects)):
            last = self._investigate({}, final=True)
            # A function that has returned took its variables with it; for those, the last look stands.
            still = [each for each in still if not self.investigator.could_see(each)]
            still += [each for each in last if each.root and (each.leak_at_end or each.verdict == "leak")]
        told = [entry.suspect.keys for entry in ledger.standing() if entry.finding.status == "leak"]
        entries = (
            ledger.enter(suspect, "leak", self.at, RunLength(), self._forecast(suspect))
            for suspect in still
            if not any(keys & suspect.keys for keys in told)
        )
        news = [entry for entry in entries if entry]
        self.record_state(news)
        return [Alarm("leak", (entry.finding,)) for entry in news]

    def report(self, *, forced: bool = False) -> None:
        run, curves, at = self.run, self.curves, self.at
        readings = dict(curves.latest)
        for memory in curves.memories():
            growth = curves.footprint_growth(memory) or curves.growth(live_gauges(memory)[0])
            readings[f"{memory}/growth_per_step"] = growth.rate * self._batches_per_train_step() if growth else 0
        if run.journal.sample(at.axis, at.phase, readings, forced=forced) and run.rations.loggers.balance(at.time) > 0:
            start = time.perf_counter()  # wall time, as a logger may wait for a server
            with run.faults.contained("passing the curves to the Trainer's loggers"):
                self.driver.log(tensorboard.scalars(tensorboard.shown(readings)), at.axis)
            run.rations.loggers.charge(time.perf_counter() - start)

    def record_state(self, news: list[Entry]) -> None:
        journal = self.run.journal
        for entry in {entry.number: entry for entry in (*self.run.ledger.standing(), *news)}.values():
            journal.finding(entry.number, entry.finding, self.at.axis, news=entry in news)
        if self.investigator.largest:
            journal.note("holders", self.at.axis, holders=self.investigator.largest)

    def moment(self, phase: str, *, boundary: bool = False) -> Position:
        axis = self.driver.axis()
        if axis is None:
            axis = self._first_axis + (self.train_steps or self.steps)
        now = time.perf_counter()
        return Position(self.steps, self.train_steps, self._epochs, now, axis, phase, boundary, passes=self.passes)

    def plan(self) -> RunLength:
        """In batches of all phases."""
        plan, scale = self.driver.plan("train" if self.train_steps else self.at.phase), self._batches_per_train_step()
        return dataclasses.replace(
            plan,
            steps_left=plan.steps_left and plan.steps_left * scale,
            phase_steps_left=self.driver.plan(self.at.phase).phase_steps_left,
        )

    def _investigate(self, fresh: dict[str, float], *, urgent: bool = False, final: bool = False) -> list[Suspect]:
        unread = (("heap", "host/live_heap"), ("handles", "handles/files"))
        forced = tuple(probe for probe, gauge in unread if gauge not in fresh)
        more = self.run.sampler.read_slow(self.steps, time.perf_counter(), forced=forced)
        fresh = {**fresh, **more}
        if not final:
            self.curves.add(dataclasses.replace(self.at, boundary=False), more)
        stale = () if "host/live_heap" in fresh else ("host/live_heap", "host/slack")
        readings = {gauge: value for gauge, value in {**self.curves.latest, **fresh}.items() if gauge not in stale}
        at = dataclasses.replace(self.at, readings=readings)
        self._looked = (at.step, readings)
        return self.investigator.look(at, self.plan(), self.curves, self.driver.seeds(), urgent=urgent, final=final)

    def _forecast(self, suspect: Suspect) -> Forecast | None:
        own = self.curves.forecast(suspect.memory, self.run.neighbours_rate)
        return own or self.curves.forecast_at(suspect.memory, suspect.rate, suspect.size)

    def _oom_soon(self) -> list[Alarm]:
        alarms, self._latest_sample = [], 1 << 62
        for memory in (*self.curves.memories(), "handles"):
            forecast = self.curves.forecast(memory, self.run.neighbours_rate)
            if forecast and memory not in self._warned_soon:
                # Whatever the budget says, the end is never slept through. That takes only a few more samples.
                self._latest_sample = min(self._latest_sample, self.steps + max(1, int(forecast.steps / 4)))
            if forecast is None or not forecast.soon or memory in self._warned_soon:
                continue
            plan, ledger = self.plan(), self.run.ledger
            if forecast.allows(plan.steps_left) or not self._is_doomed(memory, forecast, plan):
                continue
            if not ledger.standing(memory):
                alarms += self.look({}, urgent=True)
            if not ledger.standing(memory) and memory != "handles":
                entry = ledger.enter(self._culprit(memory), "growing", self.at, plan, forecast)
                alarms += [Alarm("growing", (entry.finding,))] if entry else []
            entries = ledger.standing(memory)
            for entry in entries:
                ledger.refresh(entry, self.at, plan, forecast, memory)
            self._warned_soon.add(memory)
            self.record_state(
                [entry for entry in entries if any(a.findings[0].holder == entry.finding.holder for a in alarms)]
            )
            alarms += [Alarm("oom_soon", tuple(entry.finding for entry in entries), memory)] * bool(entries)
        return alarms

    def _is_doomed(self, memory: str, forecast: Forecast, plan: RunLength) -> bool:
        """A healthy buffer may fill most of the headroom and stop, so the weaker the evidence, the later the alarm."""
        if any(entry.finding.status == "leak" for entry in self.run.ledger.standing(memory)):
            return True
        suspects = [each for each in self._suspects if memory in each.rates and each.verdict != "harmless"]
        verdicts = [fits(each, plan, forecast) for each in suspects]
        if verdicts and all(verdicts):
            return False
        if False in verdicts or any(each.verdict == "growing" for each in suspects):
            return forecast.spent >= 0.5 or forecast.imminent
        # Where others have filled the memory, any creep of ours would look fatal.
        growth = self.curves.footprint_growth(memory) or self.curves.worker_growth()
        ours = growth is not None and growth.size >= 0.02 * self.curves.latest.get(f"{memory}/used", 0)
        return ours and (forecast.imminent or forecast.spent >= 0.9)

    def _culprit(self, memory: str) -> Suspect:
        """For growth that is fatal though nothing has been found wrong with it."""
        growth = self.curves.footprint_growth(memory) or self.curves.worker_growth()
        rate, size, since = (growth.rate, growth.size, growth.since) if growth else (0.0, 0.0, self.steps)
        known = [each for each in self._suspects if each.memory == memory and each.rate >= rate / 4]
        start = dataclasses.replace(self.at, step=since, train_step=0, axis=max(0, self.at.axis - self.steps + since))
        unknown = Suspect(
            frozenset([f"unheld {memory}"]), "growing", "unknown", memory, rate, size, start, trains=False
        )
        suspect = dataclasses.replace(max(known, key=lambda each: each.rate, default=unknown))
        if not suspect.explanation:
            suspect.explanation, suspect.fix = advise(
                "results" if suspect.holder else "shared_memory" if memory == "shm" else "unknown"
            )
        return suspect

    def _pressure(self) -> list[Alarm]:
        alarms, latest = [], self.curves.latest
        for memory in self.curves.memories():
            if limit := latest.get(f"{memory}/limit"):
                share = 1 - latest[f"{memory}/free"] / limit
                if share >= self.run.policy.pressure_at:
                    again = memory in self._pressed
                    if not again or self.run.actions.would_empty_cache():
                        alarms.append(Alarm("pressure", (), memory, share=share, repeated=again))
                    self._pressed.add(memory)
                elif share < self.run.policy.pressure_at - _PRESSURE_RELIEF:
                    self._pressed.discard(memory)
        return alarms

    def _grew_since_look(self, suspect: Suspect) -> bool:
        """By the gauges, unless too little time has passed for them to show it."""
        step, before = self._looked
        expected = suspect.rate * (self.curves.step - step)
        if (
            expected < 2 * MIB
            or suspect.memory in ("workers", "handles")
            or (suspect.trains and self.at.phase != "train")
        ):
            return True
        gauges = [gauge for gauge in live_gauges(suspect.memory) if gauge in before]
        return any(self.curves.latest[gauge] - before[gauge] > 0.4 * expected for gauge in gauges)

    def _batches_per_train_step(self) -> float:
        return self.steps / self.train_steps if self.train_steps else 1.0

    def _plan_next(self, *, at_once: bool = False) -> None:
        ration, now, step = self._cadence.ration, time.perf_counter(), self.steps
        due = self._cadence.next_step if ration.balance(now) > 0 else 1 << 62
        if self._schedule.ration.balance(now) > 0:
            due = min(due, self._schedule.next_step)
        due = min(due, self._latest_sample)
        watching = self.investigator.watching.running or self.hidden_peaks.running
        self.due_step = step + 1 if at_once or watching else max(step + 1, due)
        self.due_time = min(ration.rested_at, self.at.time + 1)
