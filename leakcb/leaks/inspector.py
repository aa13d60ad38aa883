"""Runs inspections of the heap: a walk, each detector in turn, and the verdicts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from leakcb.code.line_finder import LineFinder
from leakcb.code.source import Sources, remember
from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecaster
from leakcb.detection.surge import RISES
from leakcb.heap import tree
from leakcb.heap.census import largest_holders
from leakcb.heap.roots import find_roots
from leakcb.heap.walk import Walk, paused
from leakcb.leaks import verdict
from leakcb.leaks.detectors import DETECTORS
from leakcb.leaks.holders import groups as holder_groups
from leakcb.leaks.holders.path_history import PathHistory
from leakcb.leaks.inspection import Inspection
from leakcb.leaks.verdict import Suspect
from leakcb.model.evidence import Evidence
from leakcb.model.gauges import HOST, Memory, Readings
from leakcb.model.position import Position, RunLength
from leakcb.probes.devices.history import History
from leakcb.support import frames, pause, torch_private
from leakcb.support.clock import Clock
from leakcb.support.internal_errors import InternalErrors

# Recording stacks can cost half of a step, so it ends even if the growth is never explained.
_MOST_INSPECTIONS_WITH_STACKS = 40


@dataclass(frozen=True)
class Result:
    """What one inspection has found, as plain data."""

    at: Position
    suspects: list[Suspect]
    complete: bool
    """False if some part failed, so that what it did not find may still be there."""
    pending: bool = False
    """Whether a few more inspections will settle something."""
    search_seconds: float = 0.0
    largest: Sequence[Mapping[str, object]] = ()
    """The largest holders, for the record."""
    could_see: Callable[[Evidence], bool] = lambda _: False
    """Whether the variable of an earlier piece of evidence still existed."""
    unexplained: Mapping[Memory, float] = dataclasses.field(default_factory=dict)


class Inspector:
    """`stacks` asks for the CUDA allocator's stacks on any unexplained growth, since the policy takes snapshots."""

    def __init__(
        self, curves: Curves, ignore: Sequence[str], clock: Clock, errors: InternalErrors, *, scale: float, stacks: bool
    ) -> None:
        self._curves, self._forecaster, self._ignore = curves, Forecaster(curves), ignore
        self._clock, self._errors, self._scale, self._stacks = clock, errors, scale, stacks
        self.lines, self.history = LineFinder(), History()
        self._paths = PathHistory()
        self._detectors = [detector() for detector in DETECTORS]
        self._inspections_with_stacks = 0

    def look(
        self, at: Position, run_length: RunLength, seeds: Mapping[str, object], *, urgent: bool, final: bool
    ) -> Result:
        with self._errors.contained("diagnosis"), frames.untraced(), pause.limited(), paused() as collecting:
            roots = find_roots(seeds)
            roots.later += [root for detector in self._detectors for root in detector.more_roots()]
            walk = self._paths.walk(roots, pages=any(each.needs_pages(self._forecaster) for each in self._detectors))
            remember([*(scope.file for scope in roots.callers), *walk.files])
            at = dataclasses.replace(at, readings={**at.readings, **self._own_readings(walk)})
            groups = holder_groups.gather(self._paths.update(walk, at, final=final))
            inspection = Inspection(
                roots,
                walk,
                Sources(walk.files),
                at,
                run_length,
                self._curves,
                groups,
                self.lines,
                self._clock,
                urgent,
                final,
                self._scale,
                self.history.has_run(),
                focus=self._paths.focus,
                collecting=collecting,
            )
            succeeded = 0
            for detector in self._detectors:
                with self._errors.contained("diagnosis"):
                    inspection.found += list(detector.examine(inspection))
                    succeeded += 1
            self._steer_history(inspection)
            return self._result(inspection, complete=succeeded == len(self._detectors))
        return Result(at, [], complete=False)

    def judge_at_end(self, result: Result) -> list[Suspect]:
        found = (suspect.evidence for suspect in result.suspects)
        return verdict.suspects(found, self._ignore, self._forecaster, result.at.step, at_end=True)

    def close(self) -> None:
        self.lines.poll(0, stop=True)
        self.history.close()

    def _result(self, inspection: Inspection, *, complete: bool) -> Result:
        at, roots = inspection.at, inspection.roots
        suspects = verdict.suspects(inspection.found, self._ignore, self._forecaster, at.step)
        graphs = [each for each in suspects if each.evidence.cause == "autograd_graph"]
        in_graphs = [(each.evidence.holder, str(each.memory), each.size) for each in graphs if each.evidence.holder]
        names = {name for name, _ in roots.first + roots.later}

        def could_see(evidence: Evidence) -> bool:
            return evidence.root is not None and (evidence.root in names or not getattr(evidence.root, "scope", None))

        pending = inspection.pending or self.history.running
        largest = largest_holders(inspection.walk, in_graphs)
        return Result(
            at, suspects, complete, pending, inspection.search_seconds, largest, could_see, inspection.unexplained
        )

    def _own_readings(self, walk: Walk) -> Readings:
        sizes = tree.bytes_by_memory(walk.top.total)
        return {
            **{memory.walked: sizes.get(memory, 0) for memory in (HOST, *self._curves.memories())},
            HOST.graph_nodes: torch_private.next_sequence_number(),
            HOST.compilations: torch_private.compilations(),
        }

    def _steer_history(self, inspection: Inspection) -> None:
        """Record the allocator's stacks only while growth on a device has no explanation."""
        settled = [each for each in inspection.found if each.significant or not inspection.pending]
        unexplained = any(
            self._forecaster.recent_growth(memory, RISES) and not any(memory in each.rates for each in settled)
            for memory in self._curves.memories()
            if memory.kind == "cuda"
        )
        wanted = not inspection.final and (inspection.wants_stacks or (self._stacks and unexplained))
        self._inspections_with_stacks += wanted
        self.history.need("stacks", wanted and self._inspections_with_stacks <= _MOST_INSPECTIONS_WITH_STACKS)
