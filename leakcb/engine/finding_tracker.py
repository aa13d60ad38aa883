"""What the user has been told. Turns each inspection's suspects into findings, and notices what has changed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from leakcb.detection.forecast import NOTABLE_RATIO, Forecast
from leakcb.leaks.verdict import Suspect, Verdict
from leakcb.model.findings import Finding, Status, weightiest_first
from leakcb.model.gauges import HANDLES, HOST, MPS, WORKERS, Memory
from leakcb.model.position import Position, RunLength

_MOST_ENTRIES = 64
# Growth has stopped when this many inspections have missed it, over this many steps and this share of its life.
_MISSES, _QUIET_STEPS, _QUIET_SHARE = 3, 20, 1 / 4
# A holder does not add to a memory in which it takes less than this share, as with a tensor's few Python bytes.
_LEAST_SHARE = 1 / 16


@dataclass
class TrackedFinding:
    """A finding, with what is needed to follow it."""

    number: int
    finding: Finding
    suspect: Suspect
    seen: Position | None
    """The last inspection that saw it grow; None once its stage is over."""
    missed: tuple[Position, ...] = ()
    """The first few of the inspections in a row that have not."""
    exclusive: bool = False
    """It grows only from run to run, so what an inspection sees of it within a stage is no second finding."""
    earlier: bool = False
    """A stage before the open one found it, and the open one has not."""


class FindingTracker:
    """The only writer of findings. Its methods return the entries that are news to the user."""

    def __init__(self, rank: int) -> None:
        self._rank, self._numbers = rank, itertools.count(1)
        self.entries: list[TrackedFinding] = []
        self.findings: list[Finding] = []
        self.unit = "step"
        """What a step is to the user."""
        self.runs_in_stage = 1

    @property
    def doubtful(self) -> bool:
        return any(entry.missed for entry in self.standing())

    @property
    def of_this_stage(self) -> list[Finding]:
        """What the open stage answers for: the unresolved findings that it has made or seen again."""
        findings = (entry.finding for entry in self.entries if not entry.earlier)
        return weightiest_first(each for each in findings if each.status != "resolved")

    def standing(self, memory: Memory | None = None) -> list[TrackedFinding]:
        """Of this stage, and if a memory is given, those that add to it."""
        entries = [entry for entry in self.entries if entry.seen and entry.finding.status != "resolved"]
        return [entry for entry in entries if memory is None or adds_to(entry.suspect, memory)]

    def between_runs(self, memory: Memory) -> list[TrackedFinding]:
        """What earlier runs have left in this memory."""
        return [entry for entry in self.entries if entry.finding.unit == "run" and adds_to(entry.suspect, memory)]

    def enter_between_runs(
        self, suspect: Suspect, status: Status, runs_left: int | None, *, exclusive: bool
    ) -> TrackedFinding:
        """Add or refresh a finding whose rate is by the run. No inspection within a stage confirms or resolves it."""
        finding = self._finding(suspect, status, Position(0), RunLength(), None)
        finding = replace(
            finding, unit="run", bytes_per_step=0, bytes_per_unit=round(suspect.rate), runs_to_oom=runs_left
        )
        keys = suspect.evidence.keys
        entry = next((each for each in self.between_runs(suspect.memory) if each.suspect.evidence.keys & keys), None)
        if entry is None:
            self._make_room()
            self.entries.append(entry := TrackedFinding(next(self._numbers), finding, suspect, None))
        entry.finding, entry.suspect, entry.exclusive, entry.earlier = finding, suspect, exclusive, False
        self._publish()
        return entry

    def review(
        self,
        suspects: list[Suspect],
        at: Position,
        run_length: RunLength,
        forecast_for: Callable[[Suspect], Forecast | None],
        *,
        complete: bool = True,
    ) -> list[TrackedFinding]:
        """An inspection that is not `complete` can add findings, but resolves none."""
        for entry in self.standing() if complete else ():
            entry.missed = (*entry.missed, at)[:_MISSES]
        news = []
        for suspect in sorted(suspects, key=lambda each: each.evidence.holder is None):
            forecast = forecast_for(suspect)
            news += self.enter(suspect, suspect.status(at, run_length, forecast), at, run_length, forecast)
        for entry in self.standing():
            if complete and _has_stopped(entry, at):
                gone = dict.fromkeys(("steps_to_oom", "seconds_to_oom", "finishes_first", "total_bytes_per_unit"))
                entry.finding = replace(entry.finding, status="resolved", speeds_up=False, **gone)  # type: ignore[arg-type]
                news.append(entry)
        self._publish()
        return news

    def enter(
        self, suspect: Suspect, status: Status | None, at: Position, run_length: RunLength, forecast: Forecast | None
    ) -> list[TrackedFinding]:
        """Add or refresh one finding."""
        matches = [entry for entry in self.entries if entry.suspect.evidence.keys & suspect.evidence.keys]
        if any(entry.exclusive for entry in matches) or self._is_left_behind(suspect):
            return []
        matches = [entry for entry in matches if entry.finding.unit != "run" and not _is_another_stages(entry, suspect)]
        if not matches and status:  # growth that was told without a holder may have found one
            matches = [each for each in self.standing(suspect.memory) if each.missed and not each.finding.holder][:1]
        for other in matches[1:]:
            other.missed = ()
        entry = matches[0] if matches else None
        before = entry.finding.status if entry else "resolved"
        if entry and before != "resolved":
            if suspect.verdict >= Verdict.HARMLESS and status is None:  # it still grows, but less is known of it now
                entry.seen, entry.missed = entry.seen and at, ()
                return []
            # A leak that has been told is not taken back while it grows.
            status = before if before == "leak" else status or before
        if status is None:
            return []
        finding = self._finding(suspect, status, at, run_length, forecast)
        if entry is None:
            self._make_room()
            self.entries.append(entry := TrackedFinding(next(self._numbers), finding, suspect, at))
        named = before != "resolved" and finding.holder is not None and entry.finding.holder is None
        keys = suspect.evidence.keys | entry.suspect.evidence.keys
        entry.suspect = replace(suspect, evidence=replace(suspect.evidence, keys=keys))
        entry.finding, entry.seen, entry.missed, entry.earlier = finding, at, (), False
        self._publish()
        return [entry] if status != before or named else []

    def retell(
        self, memory: Memory, at: Position, run_length: RunLength, forecast_for: Callable[[Suspect], Forecast | None]
    ) -> list[TrackedFinding]:
        """Give the findings that add to `memory` its forecast, now that it is known to fill first."""
        entries = self.standing(memory)
        for entry in entries:
            if memory in entry.suspect.evidence.rates:
                entry.suspect = replace(entry.suspect, memory=memory)
            entry.finding = self._finding(
                entry.suspect, entry.finding.status, at, run_length, forecast_for(entry.suspect)
            )
        self._publish()
        return entries

    def end_stage(self) -> None:
        self.runs_in_stage = 1
        for entry in self.entries:
            entry.seen, entry.earlier = None, True

    def _is_left_behind(self, suspect: Suspect) -> bool:
        """Whether growth without a holder is that of earlier runs, in a stage that has several."""
        held = sum(entry.suspect.size for entry in self.between_runs(suspect.memory) if entry.exclusive)
        return suspect.evidence.holder is None and self.runs_in_stage > 1 and held >= suspect.size / 2

    def _make_room(self) -> None:
        """Forget the mildest and oldest finding that is over. The record still has it."""
        over = [entry for entry in self.entries if not entry.seen or entry.finding.status == "resolved"]
        if len(self.entries) >= _MOST_ENTRIES and over:
            self.entries.remove(
                min(over, key=lambda each: (each.finding.status != "resolved", each.finding.status == "leak"))
            )

    def _publish(self) -> None:
        self.findings = weightiest_first(entry.finding for entry in self.entries)

    def _finding(
        self, suspect: Suspect, status: Status, at: Position, run_length: RunLength, forecast: Forecast | None
    ) -> Finding:
        evidence = suspect.evidence
        # The user counts training steps, not the validation batches between them.
        trained = at.train_step - evidence.since.train_step
        scale = (at.step - evidence.since.step) / trained if evidence.trains and trained > 0 else 1.0
        advice = evidence.advice
        rate = scale * (evidence.rates.get(HOST, 0) if suspect.memory == HANDLES else suspect.rate)
        steps_per_minute = 60 * (at.step - evidence.since.step) / max(1e-3, at.time - evidence.since.time)
        steps_per_unit = steps_per_minute if self.unit == "minute" else 1.0
        total = scale * forecast.rate if forecast and suspect.memory != HANDLES else 0.0
        return Finding(
            status=status,
            cause=evidence.cause,
            memory=str(suspect.memory),
            holder=evidence.holder,
            location=evidence.location,
            bytes_per_step=round(rate),
            steps_to_oom=int(forecast.steps / scale) if forecast else None,
            explanation=advice.why if advice else "",
            fix=advice.fix if advice else "",
            rank=self._rank,
            contents=evidence.contents,
            since_step=evidence.since.axis,
            seconds_to_oom=round(forecast.seconds, 1) if forecast else None,
            finishes_first=forecast.allows(run_length.steps_left) if forecast else None,
            unit=self.unit,
            bytes_per_unit=round(rate * steps_per_unit),
            total_bytes_per_unit=round(total * steps_per_unit) if total > NOTABLE_RATIO * rate else None,
            speeds_up=forecast is not None and forecast.speeds_up,
        )


def adds_to(suspect: Suspect, memory: Memory) -> bool:
    """The workers' memory is the host's too, and so is that of MPS."""
    rates = suspect.evidence.rates
    if suspect.memory == memory or (memory == HOST and suspect.memory in (WORKERS, MPS)):
        return True
    return memory in rates and (memory == HANDLES or rates[memory] > _LEAST_SHARE * max(rates.values()))


def _is_another_stages(entry: TrackedFinding, suspect: Suspect) -> bool:
    """A holder that grew in training and now gathers results, or the reverse, is judged anew."""
    return entry.earlier and entry.suspect.evidence.trains != suspect.evidence.trains


def _has_stopped(entry: TrackedFinding, at: Position) -> bool:
    seen, evidence = entry.seen, entry.suspect.evidence
    if seen is None or len(entry.missed) < _MISSES:
        return False
    # A training step's leak has not stopped just because validation or testing has begun.
    now, first_miss, last, since = (
        each.train_step if evidence.trains else each.step for each in (at, entry.missed[0], seen, evidence.since)
    )
    by_epoch = entry.finding.status == "leak" and seen.epoch > evidence.since.epoch
    quiet = now - first_miss >= max(_QUIET_STEPS, _QUIET_SHARE * (last - since))
    return quiet and (not by_epoch or at.epoch - seen.epoch >= 2)
