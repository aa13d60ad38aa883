"""What one look concludes, and what it has to go on."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from leakcb.detection.curves import Curves
from leakcb.detection.series import Position
from leakcb.model.findings import Cause, Location
from leakcb.model.sizes import KIB
from leakcb.usage.code_reading import Program

if TYPE_CHECKING:
    from leakcb.heap.roots import Name

Verdict = Literal["leak", "growing", "waiting", "expected", "harmless"]
"""`waiting` has an excuse that wears off; `expected` matters only if it will not fit; `harmless` is never told."""


@dataclass
class Suspect:
    """Plain data: it outlives the look. Steps are batches of all phases."""

    keys: frozenset[str]
    """Suspects that share a key are the same fault."""
    verdict: Verdict
    cause: Cause
    memory: str
    rate: float
    size: float
    since: Position
    holder: str | None = None
    location: Location | None = None
    contents: str = ""
    explanation: str = ""
    fix: str = ""
    horizon: float | None = None
    """Steps until the growth should end by itself, if that is known."""
    leak_at_end: bool = False
    """Whether it is a leak if it is still growing at the last step."""
    trains: bool = True
    root: Name | None = None
    unmeasured: bool = False
    """It holds more than a walk can add up, so it accounts for whatever else grows in its memory."""
    elsewhere: dict[str, float] = field(default_factory=dict)
    """Its rate in each memory other than `memory`, which is the one that it fills first."""

    @property
    def rates(self) -> dict[str, float]:
        return {**self.elsewhere, self.memory: self.rate}

    def occupy(self, sizes: dict[str, float], steps: float, curves: Curves) -> None:
        """Take its growth in each memory over `steps` steps, and go by the memory that it fills first."""

        def lasts(memory: str) -> tuple[float, bool]:
            headroom = curves.headroom(memory)
            if headroom is None:  # a device of unknown size is taken to be the smaller memory
                return (0.0 if ":" in memory and sizes[memory] >= max(sizes.values()) / 8 else math.inf), True
            return max(1.0, headroom) / max(1.0, sizes[memory]), memory == "host"

        # A few bytes a step, such as a scalar's, are not worth naming a memory for.
        notable = [memory for memory, size in sizes.items() if size >= min(KIB * steps, max(sizes.values()))]
        self.memory = min(notable, key=lasts)
        self.size, self.rate = sizes[self.memory], sizes[self.memory] / steps
        self.elsewhere = {memory: size / steps for memory, size in sizes.items() if memory != self.memory}


@dataclass(frozen=True)
class RunLength:
    """What is known of the run's length."""

    has_epochs: bool = False
    only_epoch: bool = False
    steps_left: float | None = None
    epoch_steps_left: float | None = None
    phase_steps_left: float | None = None


@dataclass
class Inspection(Program):
    at: Position
    plan: RunLength
    curves: Curves
    urgent: bool = False
    """Memory is about to run out, so less evidence will do."""
    final: bool = False
    scale: float = 1.0
    """Shrinks the least amount that is worth telling, for a run that is short on purpose."""
    pending: bool = field(default=False, init=False)
    """Something was seen that a few more looks will settle."""
    search_seconds: float = field(default=0.0, init=False)
    """What it spent on searches of the whole heap."""

    def moment_at(self, step: int) -> Position:
        """An estimate, for a step between looks."""
        at = self.at
        share = step / max(1, at.step)
        train_step = round(at.train_step * share)
        axis = at.axis - (at.train_step - train_step if at.train_step else at.step - step)
        seconds = (at.step - step) * self.curves.seconds_per_step
        return Position(step, train_step, int(at.epoch * share), at.time - seconds, max(0, axis))

    def awaits_boundary(self, epochs_outlived: int) -> bool:
        return epochs_outlived < 1 and (self.plan.has_epochs or self.roots.marks_epochs or self.at.epoch > 0)


def gauge_change(before: Position, after: Position, gauge: str) -> float:
    known = gauge in before.readings and gauge in after.readings
    return after.readings[gauge] - before.readings[gauge] if known else 0.0


def live_gauges(memory: str) -> tuple[str, ...]:
    return ("host/live_heap", "host/used") if memory == "host" else (f"{memory}/allocated", f"{memory}/used")


def merge(suspects: list[Suspect]) -> list[Suspect]:
    """One line, or two neighbours that do the same (predictions and targets), is one fault."""
    order = ["leak", "growing", "waiting", "expected", "harmless"]
    merged: list[Suspect] = []
    for suspect in sorted(suspects, key=lambda each: (order.index(each.verdict), not each.holder, -each.rate)):
        same = next((other for other in merged if _same_fault(other, suspect)), None)
        if same is None:
            merged.append(dataclasses.replace(suspect))
        else:
            same.keys |= suspect.keys
            if bool(same.holder) == bool(suspect.holder):
                rates = Counter(same.rates)
                rates.update(suspect.rates)
                if own := suspect.rates.get(same.memory):
                    same.size += suspect.size * own / (suspect.rate or own)
                same.rate, same.elsewhere = rates.pop(same.memory), dict(rates)
            if same.location != suspect.location and suspect.holder:
                same.explanation += f" The same goes for {suspect.holder}."
    return merged


def _same_fault(a: Suspect, b: Suspect) -> bool:
    if not (a.location and b.location and a.location.file == b.location.file):
        return False
    distance = abs(a.location.line - b.location.line)
    return distance == 0 or (distance == 1 and a.cause == b.cause and a.verdict == b.verdict)
