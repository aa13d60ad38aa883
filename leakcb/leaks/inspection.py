"""What a detector is given at one inspection of the heap, and what it gives back."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from leakcb.code.code_reading import Program
from leakcb.code.limits import Limit
from leakcb.code.line_finder import LineFinder
from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecaster
from leakcb.heap.effort import Focus
from leakcb.heap.roots import Name, Roots
from leakcb.heap.tree import Path
from leakcb.heap.walk import Walk
from leakcb.leaks.holders.groups import HolderGroup
from leakcb.model.evidence import Evidence
from leakcb.model.findings import Location
from leakcb.model.gauges import HOST, Memory
from leakcb.model.position import Position, RunLength


class OldGraphs(NamedTuple):
    """Earlier steps' autograd graphs may be alive without a known keeper, so the growth is not shown to be native."""

    shown: bool = False
    """False while the experiment is under way."""
    location: Location | None = None
    """The line that made them."""


@dataclass(frozen=True)
class Inspection:
    """Detectors read it and change nothing in it. It refers to the user's objects, so nothing may keep it."""

    program: Program
    at: Position
    run_length: RunLength
    curves: Curves
    groups: Sequence[HolderGroup]
    """The holders that have grown since earlier inspections, heaviest first."""
    lines: LineFinder
    """What earlier line watches have seen."""
    focus: Focus
    """Where walks already look closely."""
    urgent: bool
    """Memory is about to run out, so less evidence will do."""
    final: bool
    """The stage is ending, so its variables may be gone."""
    scale: float
    """Shrinks the least amount that is worth telling, for a run that is short on purpose."""
    history_ran: bool
    """Whether the CUDA allocator's history, which takes host memory, has run since the last inspection."""
    collecting: bool
    """Whether the program has the garbage collector on."""
    found: tuple[Evidence, ...] = ()
    """What the detectors before this one have seen."""
    old_graphs: OldGraphs | None = None

    @property
    def walk(self) -> Walk:
        return self.program.walk

    @property
    def roots(self) -> Roots:
        return self.program.roots

    @property
    def memories(self) -> list[Memory]:
        """Those whose growth is all this process's own, which that of /dev/shm is not."""
        devices = [memory for memory in self.curves.memories() if memory.is_device]
        return [HOST, *devices]

    def position_at(self, step: int) -> Position:
        """An estimate, for a step between inspections."""
        at = self.at
        share = step / max(1, at.step)
        train_step = round(at.train_step * share)
        logged_steps_since = round((at.train_step - train_step) / at.accumulation) if at.train_step else at.step - step
        time = at.time - (at.step - step) * self.curves.seconds_per_step
        return Position(step, train_step, int(at.epoch * share), time, max(0, at.axis - logged_steps_since))

    def awaits_boundary(self, epochs_outlived: int) -> bool:
        """Whether the first epoch's end, which may clear the growth, is still to come."""
        has_epochs = self.run_length.has_epochs or self.roots.marks_epochs or self.at.epoch > 0
        return has_epochs and epochs_outlived < 1


class MeasureWatch(NamedTuple):
    """A request to trace a few steps, for the line on which a number rises."""

    key: Hashable
    measure: Callable[[], float]


class LengthWatch(NamedTuple):
    """A request to trace a few steps, for the line on which a container gets longer and the values of its limits."""

    path: Path
    container: Any
    limits: Sequence[Limit] = ()
    library_names: tuple[str, ...] = ()
    """The names by which a library's code adds to the container, to find the line inside that library too."""


@dataclass
class Detection:
    """One detector's evidence, and its requests. The inspector carries those out."""

    evidence: list[Evidence] = field(default_factory=list)
    look_again: bool = False
    """It has seen something that a few more inspections will settle."""
    hurry: bool = False
    """It needs an inspection at the very next step."""
    seconds: float = 0.0
    """What its experiments have cost the steps since the last inspection."""
    watches: list[MeasureWatch | LengthWatch] = field(default_factory=list)
    focus: Focus = field(default_factory=Focus)
    """Where later walks should look closely too."""
    heap_rate: float = 0.0
    """The C heap gains this much in a step, and a watch could name the line."""
    record_stacks: bool = False
    """The CUDA allocator's history could name the line."""
    unexplained: dict[Memory, float] = field(default_factory=dict)
    """The bytes of steady growth for which no holder or cause is known."""
    old_graphs: OldGraphs | None = None


class Detector(abc.ABC):
    """Looks for one cause. It lasts for a stage, and keeps only numbers between inspections."""

    @abc.abstractmethod
    def examine(self, inspection: Inspection) -> Detection:
        """State what grows. The verdict is not the detector's to give."""

    def close(self) -> None:  # noqa: B027
        """Undo whatever it has set up between inspections."""

    def more_roots(self) -> list[tuple[Name, Any]]:
        """Objects from which the next walk should start, besides the user's variables."""
        return []

    def needs_pages(self, forecaster: Forecaster) -> bool:
        """Whether the next walk should count the pages of arrays that are not resident yet."""
        return False
