"""What a stage writes to the record, to TensorBoard and to the loop's own loggers, and its last line."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence

from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecaster
from leakcb.engine.loop import Loop
from leakcb.engine.progress import Progress
from leakcb.engine.run import Run
from leakcb.model.findings import Finding, describe, describe_unexplained, format_duration
from leakcb.model.gauges import Memory, Readings
from leakcb.policy.actions.base import Alarm
from leakcb.record import tensorboard
from leakcb.support import console
from leakcb.support.time_budget import Throttle

# Points lie this share of the run apart, so their number grows with the logarithm of its length.
_SPACING = 1 / 300
# Between those points, the record gets a sample this often, so that it shows the last seconds of a killed run.
_SAMPLE_SECONDS = 2.0
# How often the figures of standing findings, and the largest holders, are written again.
_FIGURES_SECONDS = 10.0
# What it usually costs to draw a point, with the writer's thread, and to hand it to the loop's loggers.
_POINT_SECONDS, _LOGGER_SECONDS = 2e-4, 1e-4


class Reporter:
    """Paces the output. The journal does the writing."""

    def __init__(self, run: Run, loop: Loop, progress: Progress, curves: Curves) -> None:
        self._run, self._loop, self._progress, self._curves = run, loop, progress, curves
        self._points = Throttle(run.clock, _POINT_SECONDS, 0.0005, gap=1, thinning=300)
        self._loggers = Throttle(run.clock, _LOGGER_SECONDS, 0.0004, gap=1, thinning=300)
        self._sampled_at = self._figures_at = -math.inf
        self._largest: Sequence[Mapping[str, object]] = ()
        self._missing: set[str] = set()
        self._began = progress.at.time
        self._logged_step = -1

    def sample(self, last: Readings | None = None, *, forced: bool = False) -> None:
        """Record the latest readings, with `last` on top, if a point is due."""
        run, journal, at, budget = self._run, self._run.journal, self._progress.at, self._run.budgets.readings
        first, drawn = journal.drawn_steps or (at.axis, -1)
        spaced = at.axis >= drawn + max(1.0, (at.axis - first) * _SPACING) and self._points.is_due(at.step, budget)
        draw = spaced or (forced and at.axis > drawn)
        if not (draw or forced or at.time >= self._sampled_at + _SAMPLE_SECONDS):
            return
        self._sampled_at, readings = at.time, {**self._curves.latest, **(last or {})}
        for memory in self._curves.memories():
            growth = Forecaster(self._curves).footprint_growth(memory) or self._curves.growth(memory.live[0])
            readings[memory.growth_per_step] = growth.rate * self._progress.steps_per_train_step if growth else 0
        journal.sample(at.axis, at.phase, readings, draw=draw)
        if draw:
            seconds = run.clock.cost(journal.seconds_per_point + _POINT_SECONDS / 2, _POINT_SECONDS)
            self._points.done(at.step, seconds, budget)
        if at.axis > self._logged_step and (forced or (draw and self._loggers.is_due(at.step, budget))):
            self._logged_step = at.axis
            start = time.perf_counter()  # wall time, as a logger may wait for a server
            with run.errors.contained("passing the curves to the Trainer's loggers"):
                self._loop.log(tensorboard.scalars(readings), at.axis, journal.draw_in)
            self._loggers.done(at.step, run.clock.cost(time.perf_counter() - start, _LOGGER_SECONDS), budget)

    def findings(
        self, alarms: Sequence[Alarm], largest: Sequence[Mapping[str, object]], *, forced: bool = False
    ) -> None:
        """A finding can change its holder or line without being news, and the record must not keep the old one."""
        run, journal, at = self._run, self._run.journal, self._progress.at
        news = [alarm for alarm in alarms if not alarm.repeated]
        figures = forced or bool(news) or at.time >= self._figures_at + _FIGURES_SECONDS
        for entry in run.tracker.entries:
            old = journal.recorded.get(entry.number)
            is_news = any(entry.finding in alarm.findings for alarm in news)
            changed = old is not None and (old != entry.finding if forced else _gist(old) != _gist(entry.finding))
            if is_news or changed or (figures and entry.seen):
                journal.finding(entry.number, entry.finding, at.axis, again=forced)
        for alarm in news:
            if alarm.trigger in ("growing", "leak", "resolved"):
                journal.text(describe(alarm.findings[0], ranks=run.ranks), at.axis)
        if figures and largest and (forced or largest is not self._largest):
            self._figures_at, self._largest = at.time, largest
            journal.note("holders", at.axis, holders=list(largest))
        failed = ["some growth"] if run.errors.has_told("diagnosis", "watching") else []
        for subject in (*run.sampler.missing, *failed):
            if subject not in self._missing:
                self._missing.add(subject)
                journal.note("missing", at.axis, subject=subject)

    def unexplained(self, sizes: Mapping[Memory, float]) -> None:
        self._run.unexplained = {str(memory): size for memory, size in sizes.items()}
        for memory, size in self._run.unexplained.items():
            self._run.journal.note("unexplained", self._progress.at.axis, memory=memory, bytes=round(size))

    def last_line(self, outcome: str, other_ranks: int) -> None:
        """`other_ranks` is how many of the others have findings."""
        run, steps = self._run, self._progress.train_steps or self._progress.steps
        standing = run.tracker.of_this_stage
        # After an earlier stage's finding, a plain "no leak" would read as an all-clear.
        earlier = [] if standing else [each for each in run.tracker.findings if each.status != "resolved"]
        no = "no new" if earlier else "no"
        nothing = f"{no} finding" if outcome == "oom" or run.unexplained else f"{no} leak"
        text = _tally(standing) or nothing
        if run.ranks > 1:
            text += (
                f" on rank 0, and findings on {_counted(other_ranks, 'other rank')}," if other_ranks else " on rank 0"
            )
        unit = self._loop.unit
        length = format_duration(self._progress.at.time - self._began) if unit == "minute" else _counted(steps, unit)
        text += f" in {length}" + {"aborted": ", then aborted", "oom": ", then out of memory"}.get(outcome, "")
        if earlier:
            text += f", after {_tally(earlier)} earlier"
        if run.unexplained:
            text += f", but {describe_unexplained(run.unexplained)}"
        if run.sampler.missing:
            text += f", though {' and '.join(run.sampler.missing)} could not be read"
        if run.errors.has_told("diagnosis", "watching"):
            text += ", though part of leakcb's own work failed"
        say = console.warn if standing or other_ranks or run.unexplained else console.inform
        say(f"leakcb: {text}; curves and record in {run.journal.log_dir}")


def _tally(findings: Sequence[Finding]) -> str:
    """Such as `1 leak and 2 growing`, with the first one's holder."""
    leaks = sum(finding.status == "leak" for finding in findings)
    counts = _counted(leaks, "leak") if leaks else "", f"{len(findings) - leaks} growing" if findings[leaks:] else ""
    holder = f" ({findings[0].holder})" if findings and findings[0].holder else ""
    return " and ".join(filter(None, counts)) + holder


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _gist(finding: Finding) -> tuple[object, ...]:
    return finding.status, finding.cause, finding.memory, finding.holder, finding.location
