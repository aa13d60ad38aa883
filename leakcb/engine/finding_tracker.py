"""What the user has been told. Turns each look's suspects into findings, and notices what has changed."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from leakcb.detection.forecast import Forecast
from leakcb.detection.series import Position
from leakcb.diagnosis.suspects import RunLength, Suspect
from leakcb.model.findings import Finding, Status

# An excuse wears off after this long, or this share of the headroom.
PATIENCE_SECONDS = 120.0
_PATIENCE_SHARE = 0.25
_MAX_ENTRIES = 64
_ORDER = ("leak", "growing", "resolved")

Forecaster = Callable[[Suspect], "Forecast | None"]


@dataclass
class Entry:
    number: int
    finding: Finding
    suspect: Suspect
    seen: Position | None
    """The last look that saw it grow; None once its stage is over."""
    missed: int = 0
    missed_at: Position = dataclasses.field(default_factory=lambda: Position(0))
    """The first of the looks in a row that have not."""


class FindingTracker:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._numbers = itertools.count(1)
        self.entries: list[Entry] = []
        self.findings: list[Finding] = []

    @property
    def doubtful(self) -> bool:
        return any(entry.missed for entry in self.standing())

    def standing(self, memory: str | None = None) -> list[Entry]:
        """Of this stage, and if a memory is given, those that add to it."""
        entries = [entry for entry in self.entries if entry.seen and entry.finding.status != "resolved"]
        return [entry for entry in entries if memory is None or _adds_to(entry.suspect, memory)]

    def review(self, suspects: list[Suspect], at: Position, plan: RunLength, forecaster: Forecaster) -> list[Entry]:
        """Return the entries whose status has changed."""
        for entry in self.standing():
            entry.missed, entry.missed_at = entry.missed + 1, entry.missed_at if entry.missed else at
        news = []
        for suspect in sorted(suspects, key=lambda each: each.holder is None):
            forecast = forecaster(suspect)
            if changed := self.enter(suspect, _status(suspect, at, plan, forecast), at, plan, forecast):
                news.append(changed)
        for entry in self.standing():
            if _has_stopped(entry, at):
                entry.finding = dataclasses.replace(
                    entry.finding, status="resolved", steps_to_oom=None, seconds_to_oom=None, finishes_first=None
                )
                news.append(entry)
        self._publish()
        return news

    def enter(
        self, suspect: Suspect, status: Status | None, at: Position, plan: RunLength, forecast: Forecast | None
    ) -> Entry | None:
        """Add or refresh a finding; return it if that is news."""
        matches = [entry for entry in self.entries if entry.suspect.keys & suspect.keys]
        if not matches and status:
            # Growth that was told without a holder has found one.
            vague = (each for each in self.standing(suspect.memory) if each.missed and not each.finding.holder)
            matches = list(itertools.islice(vague, 1))
        for other in matches[1:]:
            other.missed = 0
        entry = matches[0] if matches else None
        before = entry.finding.status if entry else "resolved"
        if entry and before != "resolved":
            if suspect.verdict == "harmless" and status is None:  # it still grows, but this look says less about it
                entry.seen, entry.missed = entry.seen and at, 0
                return None
            status = "leak" if "leak" in (before, status) else "growing"
        if status is None or (entry is None and len(self.entries) >= _MAX_ENTRIES):
            return None
        finding = self._finding(suspect, status, at, plan, forecast)
        if entry is None:
            self.entries.append(entry := Entry(next(self._numbers), finding, suspect, at))
        named = before != "resolved" and finding.holder is not None and entry.finding.holder is None
        entry.suspect = dataclasses.replace(suspect, keys=suspect.keys | entry.suspect.keys)
        entry.finding, entry.seen, entry.missed = finding, at, 0
        self._publish()
        return entry if status != before or named else None

    def refresh(self, entry: Entry, at: Position, plan: RunLength, forecast: Forecast | None, memory: str) -> None:
        """Tell it for `memory`, which has turned out to be the one that fills first."""
        if memory in entry.suspect.elsewhere:
            suspect, rates = entry.suspect, entry.suspect.rates
            rate = rates.pop(memory)
            size = suspect.size * rate / (suspect.rate or rate)
            entry.suspect = dataclasses.replace(suspect, memory=memory, rate=rate, size=size, elsewhere=rates)
        entry.finding = self._finding(entry.suspect, entry.finding.status, at, plan, forecast)
        self._publish()

    def end_stage(self) -> None:
        for entry in self.entries:
            entry.seen = None

    def _publish(self) -> None:
        findings = (entry.finding for entry in self.entries)
        self.findings = sorted(findings, key=lambda each: (_ORDER.index(each.status), -each.bytes_per_step))

    def _finding(
        self, suspect: Suspect, status: Status, at: Position, plan: RunLength, forecast: Forecast | None
    ) -> Finding:
        # The user counts training steps, not the validation batches between them.
        trained = at.train_step - suspect.since.train_step
        scale = (at.step - suspect.since.step) / trained if suspect.trains and trained > 0 else 1.0
        return Finding(
            status=status,
            cause=suspect.cause,
            memory=suspect.memory,
            holder=suspect.holder,
            location=suspect.location,
            bytes_per_step=round(suspect.rate * scale),
            steps_to_oom=int(forecast.steps / scale) if forecast else None,
            explanation=suspect.explanation,
            fix=suspect.fix,
            rank=self._rank,
            contents=suspect.contents,
            since_step=suspect.since.axis,
            seconds_to_oom=round(forecast.seconds, 1) if forecast else None,
            finishes_first=forecast.allows(plan.steps_left) if forecast else None,
        )


def _adds_to(suspect: Suspect, memory: str) -> bool:
    """The workers' memory is the host's too, and so is that of MPS. A tensor's few Python bytes do not count."""
    if suspect.memory == memory or (memory == "host" and suspect.memory in ("workers", "mps")):
        return True
    return suspect.elsewhere.get(memory, 0) > suspect.rate / 16


def fits(suspect: Suspect, plan: RunLength, forecast: Forecast) -> bool | None:
    """Whether the growth or the run ends before memory does; None if that is unknown."""
    if forecast.allows(plan.steps_left) or forecast.allows(suspect.horizon):
        return True
    return None if suspect.horizon is None else False


def _status(suspect: Suspect, at: Position, plan: RunLength, forecast: Forecast | None) -> Status | None:
    if suspect.verdict in ("leak", "growing"):
        return "leak" if suspect.verdict == "leak" else "growing"
    if suspect.verdict == "harmless":
        return None
    waiting = suspect.verdict == "waiting"
    if waiting and at.time - suspect.since.time >= PATIENCE_SECONDS:
        return "growing"
    if forecast is None:
        return None
    verdict = fits(suspect, plan, forecast)
    if waiting and forecast.spent >= _PATIENCE_SHARE:
        return "growing"
    return "growing" if verdict is False or (verdict is None and forecast.spent >= 0.5) else None


def _has_stopped(entry: Entry, at: Position) -> bool:
    seen, since = entry.seen, entry.suspect.since
    if seen is None or entry.missed < 3:
        return False
    # A training step's leak has not stopped just because validation or testing has begun.
    if entry.suspect.trains:
        quiet, grew = at.train_step - entry.missed_at.train_step, seen.train_step - since.train_step
    else:
        quiet, grew = at.step - entry.missed_at.step, seen.step - since.step
    slow = entry.finding.status == "leak" and seen.epoch > since.epoch
    return quiet >= max(20, grew // 4) and (not slow or at.epoch - seen.epoch >= 2)
