"""One inspection of the heap: what detectors are given, and what a detector is."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from leakcb.code.code_reading import Program
from leakcb.code.line_finder import LineFinder
from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecaster
from leakcb.heap.effort import Focus
from leakcb.heap.roots import Name
from leakcb.leaks.holders.groups import HolderGroup
from leakcb.model.evidence import Evidence
from leakcb.model.gauges import HOST, Memory
from leakcb.model.position import Position, RunLength
from leakcb.support.clock import Clock


@dataclass
class Inspection(Program):
    """It refers to the user's objects, so nothing may keep it."""

    at: Position
    run_length: RunLength
    curves: Curves
    groups: list[HolderGroup]
    """The holders that have grown since earlier inspections, heaviest first."""
    lines: LineFinder
    clock: Clock
    urgent: bool
    """Memory is about to run out, so less evidence will do."""
    final: bool
    scale: float
    """Shrinks the least amount that is worth telling, for a run that is short on purpose."""
    history_ran: bool
    """Whether the CUDA allocator's history, which takes host memory, has run since the last inspection."""
    focus: Focus = field(default_factory=Focus)
    """Where walks look closely. It lasts for the stage, and a detector may add to it."""
    collecting: bool = True
    """Whether the program has the garbage collector on."""
    found: list[Evidence] = field(default_factory=list)
    """What the detectors before this one have seen."""
    unexplained: dict[Memory, float] = field(default_factory=dict)
    """The bytes of steady growth for which no holder or cause is known."""
    pending: bool = False
    """A detector sets this when it has seen something that a few more inspections will settle."""
    wants_stacks: bool = False
    """A detector sets this when the CUDA allocator's history could name the line."""
    search_seconds: float = 0.0

    @property
    def memories(self) -> list[Memory]:
        """Those whose growth is all this process's own, which that of /dev/shm is not."""
        return [HOST, *(memory for memory in self.curves.memories() if memory.is_device)]

    @contextlib.contextmanager
    def searching(self, usual_seconds: float) -> Iterator[None]:
        """For a search of the whole heap, which has a time budget of its own."""
        cost = self.clock.stopwatch(usual_seconds)
        yield
        self.search_seconds += cost()

    def position_at(self, step: int) -> Position:
        """An estimate, for a step between inspections."""
        at = self.at
        share = step / max(1, at.step)
        train_step = round(at.train_step * share)
        axis = at.axis - (at.train_step - train_step if at.train_step else at.step - step)
        seconds = (at.step - step) * self.curves.seconds_per_step
        return Position(step, train_step, int(at.epoch * share), at.time - seconds, max(0, axis))

    def awaits_boundary(self, epochs_outlived: int) -> bool:
        """Whether the first epoch's end, which may clear the growth, is still to come."""
        return epochs_outlived < 1 and (self.run_length.has_epochs or self.roots.marks_epochs or self.at.epoch > 0)


class Detector(abc.ABC):
    """Looks for one cause. It lasts for a stage, and keeps only numbers between inspections."""

    @abc.abstractmethod
    def examine(self, inspection: Inspection) -> Iterable[Evidence]:
        """State what grows. The verdict is not the detector's to give."""

    def more_roots(self) -> list[tuple[Name, Any]]:
        """Objects from which the next walk should start, besides the user's variables."""
        return []

    def needs_pages(self, forecaster: Forecaster) -> bool:
        """Whether the next walk should count the pages of arrays that are not resident yet."""
        return False
