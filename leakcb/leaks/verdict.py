"""The one place that decides whether evidence is a leak, and that applies the policy's `ignore`."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from leakcb.detection.forecast import Forecast, Forecaster
from leakcb.leaks import thresholds
from leakcb.model.evidence import Advice, Evidence
from leakcb.model.findings import Status
from leakcb.model.gauges import HANDLES, SHARED_MEMORY, Memory
from leakcb.model.position import Position, RunLength


class Verdict(enum.IntEnum):
    """The worst comes first."""

    LEAK = 0
    GROWING = 1
    WAITING = 2
    """It has an excuse that will wear off."""
    EXPECTED = 3
    """It has a known end, and matters only if that will not fit."""
    HARMLESS = 4
    IGNORED = 5


def judge(evidence: Evidence, ignore: Sequence[str], *, at_end: bool = False) -> Verdict:
    """`at_end` is true at the run's last step, when nothing can clear the growth any more."""
    paths = [_parts(path) for path in (evidence.holder, evidence.alias) if path]
    behaviour, expected_end = evidence.behaviour, evidence.behaviour.expected_end
    if any(_parts(entry) in path for entry in ignore for path in paths):
        return Verdict.IGNORED
    if not evidence.significant:
        return Verdict.HARMLESS
    if expected_end and expected_end.firm:
        return Verdict.EXPECTED
    if behaviour.never_intended or (behaviour.unbounded and (at_end or (behaviour.outlived and not expected_end))):
        return Verdict.LEAK
    return Verdict.WAITING if expected_end else Verdict.GROWING


@dataclass(frozen=True)
class Suspect:
    """Evidence with its verdict, as of the step `step`."""

    evidence: Evidence
    verdict: Verdict
    memory: Memory
    """The one that it fills first."""
    step: int

    @property
    def rate(self) -> float:
        return self.evidence.rates[self.memory]

    @property
    def size(self) -> float:
        return self.rate * self.evidence.steps

    def fits(self, at: Position, run_length: RunLength, forecast: Forecast) -> bool | None:
        """Whether the growth or the run ends before memory does; None if that is unknown."""
        expected_end = self.evidence.behaviour.expected_end
        left = (
            None
            if expected_end is None or expected_end.steps is None
            else max(0.0, expected_end.steps - (at.step - self.step))
        )
        return forecast.allows(run_length.steps_left) or forecast.allows(left)

    def status(self, at: Position, run_length: RunLength, forecast: Forecast | None) -> Status | None:
        """What the user is told; None for nothing. Growth with an excuse is told once that looks doubtful."""
        if self.verdict is Verdict.LEAK:
            return "leak"
        told = self.verdict is Verdict.GROWING
        if self.verdict is Verdict.WAITING:
            told |= at.time - self.evidence.since.time >= thresholds.PATIENCE_SECONDS
            told |= forecast is not None and forecast.share_taken >= thresholds.PATIENCE_SHARE
        if self.verdict in (Verdict.WAITING, Verdict.EXPECTED) and forecast:
            fits = self.fits(at, run_length, forecast)
            told |= fits is False or (fits is None and forecast.share_taken >= thresholds.DOUBTFUL_SHARE)
        return "growing" if told else None


def suspects(
    found: Iterable[Evidence], ignore: Sequence[str], forecaster: Forecaster, step: int, *, at_end: bool = False
) -> list[Suspect]:
    """Judge all of it, the worst first. One line, or two neighbours that do the same, is one fault."""
    judged = [(judge(each, ignore, at_end=at_end), each) for each in found]
    judged.sort(key=lambda pair: (pair[0], not pair[1].holder, -sum(pair[1].rates.values())))
    merged: list[tuple[Verdict, Evidence]] = []
    for verdict, evidence in judged:
        for index, (earlier_verdict, earlier) in enumerate(merged):
            if verdict is not Verdict.IGNORED and _same_fault(earlier, evidence, alike=verdict is earlier_verdict):
                merged[index] = (earlier_verdict, _joined(earlier, evidence))
                break
        else:
            merged.append((verdict, evidence))
    return [Suspect(evidence, verdict, _fills_first(evidence, forecaster), step) for verdict, evidence in merged]


def blamed(evidence: Evidence, memory: Memory, step: int) -> Suspect:
    """For growth that is about to exhaust a memory, which neither an excuse nor `ignore` can make harmless."""
    return Suspect(evidence, Verdict.GROWING, memory, step)


def status_between_runs(suspect: Suspect, *, fatal: bool) -> Status | None:
    """What the user is told of growth by the run. `fatal` says that the next runs will not fit, which ends excuses."""
    if suspect.verdict is Verdict.EXPECTED and fatal:
        return "leak" if suspect.evidence.cause == "reference_cycle" else "growing"
    return "leak" if suspect.verdict is Verdict.LEAK else "growing" if suspect.verdict is Verdict.GROWING else None


def _parts(path: str) -> str:
    """`ignore` matches whole parts of a path, in a row."""
    return "|" + "".join(f"{part}|" for part in re.findall(r"[^\s.\[\]'\"*()]+", path))


def _same_fault(a: Evidence, b: Evidence, *, alike: bool) -> bool:
    if not (a.location and b.location and a.location.file == b.location.file):
        return False
    distance = abs(a.location.line - b.location.line)
    return distance == 0 or (distance == 1 and alike and a.cause == b.cause)


def _joined(first: Evidence, other: Evidence) -> Evidence:
    rates, advice = Counter(first.rates), first.advice
    if bool(first.holder) == bool(other.holder):
        rates.update(other.rates)
    if advice and other.holder and first.location != other.location:
        advice = Advice(f"{advice.why} The same goes for {other.holder}.", advice.fix)
    return dataclasses.replace(first, keys=first.keys | other.keys, rates=dict(rates), advice=advice)


def _fills_first(evidence: Evidence, forecaster: Forecaster) -> Memory:
    rates = evidence.rates
    largest = rates[evidence.largest_memory]

    def steps_left(memory: Memory) -> float:
        headroom = forecaster.headroom(memory)
        if headroom is None:  # a device of unknown size is taken to be smaller than the host
            return 0.0 if memory.is_device and rates[memory] >= largest / 8 else math.inf
        return max(1.0, headroom) / (rates[memory] or 1e-9)

    if HANDLES in rates:
        return min((memory for memory in (HANDLES, SHARED_MEMORY) if memory in rates), key=steps_left)
    # A few bytes a step, such as a scalar's, are not worth naming a memory for.
    return min((memory for memory in rates if rates[memory] >= min(thresholds.LEAST_RATE, largest)), key=steps_left)
