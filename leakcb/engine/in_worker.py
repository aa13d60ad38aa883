"""Inspections inside a DataLoader worker, once the main process has asked for them. A step is one of its batches."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any

from leakcb.detection.curves import Curves
from leakcb.engine.loop import Loop
from leakcb.engine.progress import Progress
from leakcb.engine.schedule import Schedule
from leakcb.heap import tree
from leakcb.leaks.holders.detector import Holders
from leakcb.leaks.inspector import Inspector
from leakcb.leaks.workers import link
from leakcb.leaks.workers.unheld import UnheldGrowth
from leakcb.model.evidence import Evidence
from leakcb.model.gauges import HOST
from leakcb.model.position import Position, RunLength
from leakcb.probes import host, malloc
from leakcb.support import clock as clocks
from leakcb.support import frames
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.time_budget import INSPECTION, Budget, Throttle

_USUAL_LINE_WATCH_SECONDS = 0.05


def attach(folder: str, only_epoch: bool) -> None:
    """Runs while the worker's loop is reading its queue."""
    errors = InternalErrors()
    with errors.contained("inspecting a DataLoader worker"):
        queue = _loop_variables()["index_queue"]
        queue.get = _WorkerWatch(queue, folder, only_epoch, errors)


class _WorkerWatch:
    """Takes the place of the queue's `get`. By the time that returns, the last batch has mostly been sent and freed."""

    def __init__(self, queue: Any, folder: str, only_epoch: bool, errors: InternalErrors) -> None:
        self._queue = queue
        self._folder = folder
        self._errors = errors
        self._run_length = RunLength(has_epochs=True, only_epoch=only_epoch)
        self._clock = clocks.default()
        self._progress = Progress(self._clock, first_axis=0)
        self._throttle = Throttle(self._clock, INSPECTION)
        self._schedule = Schedule(self._throttle)
        self._curves = Curves()
        self._inspector = Inspector(self._curves, (), errors, scale=1, stacks=False, detectors=(Holders, UnheldGrowth))

    def __call__(self, *arguments: Any, **options: Any) -> object:
        task = type(self._queue).get(self._queue, *arguments, **options)
        goes_on = False
        with self._errors.contained("inspecting a DataLoader worker"):
            goes_on = self._follow(task)
        if not goes_on:
            del self._queue.get
            with self._errors.contained("inspecting a DataLoader worker"):
                self._inspector.close()
        return task

    def _follow(self, task: object) -> bool:
        """A tuple asks for a batch, None ends the worker, and anything else begins a pass. Return whether to go on."""
        if type(task) is not tuple:
            self._progress.end_epoch()
            return task is not None
        self._progress.count("train")
        at = self._progress.mark(Loop())
        if self._inspector.lines.running:
            seconds = self._inspector.lines.poll(at.step)
            self._throttle.charge(self._clock.cost(seconds, _USUAL_LINE_WATCH_SECONDS), Budget.INVESTIGATION)
        if at.step > 1 and not self._schedule.is_due(at):
            return True
        return os.path.isdir(self._folder) and self._inspect(at)

    def _inspect(self, at: Position) -> bool:
        cost = self._clock.stopwatch(INSPECTION.usual_seconds)
        resident = host.Resident()
        at = replace(at, readings={**resident(high_water=False), **malloc.read_heap()})
        resident.close()
        self._curves.add(at, at.readings)
        result = self._inspector.look(at, self._run_length, _seeds(), urgent=False, final=False)
        self._schedule.inspected(result, cost(), doubtful=False)
        found = tuple(_portable(each.evidence) for each in result.suspects)
        if result.complete:
            link.send(self._folder, link.Answer(found, not result.pending, self._live_share(at)))
        self._inspector.lines.begin(at.step)
        return result.complete

    def _live_share(self, at: Position) -> float:
        first = self._curves.first
        mapped = at.change_since(first, HOST.used)
        return at.change_since(first, HOST.live_heap) / mapped if mapped > 0 and HOST.live_heap in at.readings else 1.0


def _portable(evidence: Evidence) -> Evidence:
    """A position's readings mean nothing in another process. `ignore` may name a data set by its class."""
    alias = re.sub(r"^dataset\b", lambda _: tree.class_name(_loop_variables()["dataset"]), evidence.alias)
    return replace(evidence, since=Position(0), root=None, alias=alias)


def _loop_variables() -> dict[str, Any]:
    """In a worker, the loop is the outermost call."""
    return dict(frames.running_calls()[0].variables)


def _seeds() -> dict[str, object]:
    """All that the worker was given to run. The iterator is that of an iterable data set."""
    variables = _loop_variables()
    iterator = getattr(variables.get("fetcher"), "dataset_iter", None)
    return {"dataset": variables["dataset"], "collate_fn": variables["collate_fn"], "iter(dataset)": iterator}
