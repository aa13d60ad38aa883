"""The runs of one process, whichever engines watch them: what earlier ones left behind, and how many more will fit."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from leakcb.detection.forecast import Forecaster
from leakcb.engine import excepthook
from leakcb.engine.finding_tracker import TrackedFinding
from leakcb.engine.loop import Loop
from leakcb.engine.run import Run
from leakcb.leaks import thresholds, verdict
from leakcb.leaks.runs.between_runs import BetweenRuns, RunGrowth
from leakcb.leaks.verdict import Suspect
from leakcb.model.findings import Status, place, runs_outlook
from leakcb.model.gauges import HOST, Memory, Readings
from leakcb.policy.actions.base import Alarm
from leakcb.probes.limits import THREAD_BYTES
from leakcb.support import frames
from leakcb.support.clock import Clock
from leakcb.support.time_budget import TimeBudget

# `oom_soon` fires with this many runs to spare, since the peak of a run is known only roughly.
_SOON_RUNS = 1
# Looking costs this much for each stage without drawing on the budget, which is for sweeps that have a fault.
_FREE_SECONDS, _SHARE, _CREDIT_SECONDS = 0.05, 0.003, 3.0
_MOST_LEVELS, _MOST_CALLERS = 64, 32
# After this many runs, one is inspected only if its curves rise or it lasts, and it starts with this much for readings.
_RUNS_WATCHED_CLOSELY, _ROUTINE_SECONDS = 2, 0.015


class Sweep:
    """Holds numbers and weak references. One serves the process; see `current`."""

    def __init__(self, scope: object) -> None:
        self.scope, self._lock = scope, threading.RLock()
        self._between_runs, self._budget = BetweenRuns(), TimeBudget(Clock(), _SHARE, _CREDIT_SECONDS)
        self._counts: Counter[str] = Counter()
        self._model: Callable[[], object] = lambda: None
        self._levels: dict[str, dict[Memory, list[tuple[int, int]]]] = defaultdict(dict)
        self._found: list[RunGrowth] = []
        self._told: dict[str, Status] = {}
        self._told_within_runs: set[str] = set()
        self._warned: set[Memory] = set()
        self._listener: excepthook.ErrorExplainer | None = None
        self._callers: Counter[tuple[frames.Line, ...]] = Counter()
        self._first: Readings = {}
        self._needs: dict[Memory, float] = {}
        """How much more memory a run takes at its fullest than after its first step."""

    def begin_run(
        self, run: Run, loop: Loop, readings: Readings, step: int, *, own_stage: bool = True, dying: bool = False
    ) -> list[Alarm]:
        """Call at a run's first step. Every standing finding goes to the run's tracker, and only news gets an alarm."""
        with self._lock:
            seeds = loop.seeds()
            if not self._is_new(loop.name, seeds.get("model")):
                return []
            self._counts[loop.name] += 1
            memories = [each for each in (HOST, *run.sampler.devices) if each.used in readings]
            levels = {each: readings.get(each.allocated, readings[each.used]) for each in memories}
            self._note_levels(run, loop.name, levels, readings, step)
            self._note_peaks(memories, readings)
            if own_stage and self._is_routine():
                # What a run may spend at its start has been spent on this very code already.
                budgets = run.budgets
                budgets.inspections.charge(budgets.inspections.balance + _ROUTINE_SECONDS)
                for budget in (budgets.readings, budgets.workers):
                    budget.charge(budget.balance - _ROUTINE_SECONDS)
            if dying or self._budget.balance > 0:
                cost = Clock().stopwatch(0)
                self._found = self._between_runs.examine(loop.name, self._counts[loop.name], seeds, levels)
                self._budget.charge(cost() - _FREE_SECONDS * own_stage)
            return self._review(run, readings, step, dying=dying)

    def review_death(self, run: Run, readings: Readings, step: int) -> list[Alarm]:
        """Memory has run out in a run that had begun, so growth that was expected to fit is to blame after all."""
        with self._lock:
            return self._review(run, readings, step, dying=True)

    def end_run(self, forecaster: Forecaster, entries: Iterable[TrackedFinding]) -> None:
        """`entries` are the findings of the run's own inspections, which need not be told again by the run."""
        with self._lock:
            self._told_within_runs.update(key for entry in entries for key in entry.suspect.evidence.keys)
            for memory in {gauge.memory for gauge in self._first}:
                if memory.free in self._first and (headroom := forecaster.headroom(memory)) is not None:
                    self._needs[memory] = max(self._needs.get(memory, 0), self._first[memory.free] - headroom)

    def between_stages(self, listener: excepthook.ErrorExplainer) -> None:
        """Keep this listening for errors, now that the run's own engine may be dropped."""
        self._listener = listener
        excepthook.listen(listener)

    def _is_new(self, name: str, model: object) -> bool:
        """Testing the model that has just been trained is part of the same run."""
        same = model is not None and model is self._model()
        self._model = weakref.ref(model) if model is not None else self._model
        return name == "fit" or not same

    def _is_routine(self) -> bool:
        """Whether the same lines have begun the runs before this one, and no inspection found anything in those."""
        lines = tuple(frames.running_lines())
        if lines in self._callers or len(self._callers) < _MOST_CALLERS:
            self._callers[lines] += 1
        return self._callers[lines] > _RUNS_WATCHED_CLOSELY and not self._told_within_runs

    def _note_levels(self, run: Run, name: str, levels: Mapping[Memory, float], readings: Readings, step: int) -> None:
        """Each record gets the whole curve, since a sweep's runs may each have a folder of their own."""
        number, curves = self._counts[name], self._levels[name]
        for memory, level in levels.items():
            curve = curves.get(memory, [])
            curves[memory] = [*(curve if len(curve) < _MOST_LEVELS else curve[::2]), (number, round(level))]
        if number > 1:
            memories: list[dict[str, Any]] = [
                {"memory": str(memory), "limit": _limit(memory, readings), "levels": curve}
                for memory, curve in curves.items()
            ]
            run.journal.note("runs", step, number=number, memories=memories)

    def _note_peaks(self, memories: Iterable[Memory], readings: Readings) -> None:
        for memory in memories:
            # A mark that moves from run to run is the peak of a run, and not that of some loading before the first.
            if readings.get(memory.high_water, 0) > self._first.get(memory.high_water, float("inf")):
                on_host = (each[memory.used] + each.get(memory.mapped_files, 0) for each in (self._first, readings))
                level = max(readings.get(memory.allocated, 0), self._first.get(memory.allocated, 0)) or max(on_host)
                self._needs[memory] = max(self._needs.get(memory, 0), readings[memory.high_water] - level)
        self._first = dict(readings)

    def _review(self, run: Run, readings: Readings, step: int, *, dying: bool) -> list[Alarm]:
        suspects = [
            (Suspect(each.evidence, verdict.verdict_on(each.evidence, run.policy.ignore), _memory(each), step), each)
            for each in self._found
            if dying or not each.evidence.keys & self._told_within_runs
        ]
        alarms, soon = [], defaultdict(list)
        for suspect, growth in sorted(suspects, key=lambda pair: (pair[0].verdict, -pair[0].rate)):
            memory, keys = suspect.memory, suspect.evidence.keys
            rate = sum(each.evidence.rates.get(memory, 0) for each, _ in suspects)
            need = self._needs.get(memory, 0) + THREAD_BYTES * readings.get(memory.limits_address_space, 0)
            room = max(0.0, readings[memory.free] - need) if memory.free in readings else None
            left = 0 if dying else None if room is None else int(room / rate)
            matters = suspect.size >= thresholds.NOTABLE_RUN_SHARE * readings.get(memory.used, 0)
            status = verdict.status_between_runs(suspect, fatal=matters and left is not None and left <= _SOON_RUNS)
            if status is None:
                continue
            entry = run.tracker.enter_between_runs(suspect, status, left, exclusive=growth.by_the_run)
            run.journal.finding(entry.number, entry.finding, step)
            if not any(self._told.get(key) in (status, "leak") for key in keys):
                alarms.append(Alarm(status, (entry.finding,)))
            self._told.update(dict.fromkeys(keys, status))
            # A policy that asks for a late alarm, as `guard` does, waits until no further run will fit.
            near = left is not None and left <= (0 if run.policy.oom_soon_at else _SOON_RUNS)
            near &= suspect.size >= run.policy.oom_soon_at * (suspect.size + (room or 0))
            if near and matters and not dying and memory not in self._warned:
                soon[memory].append(entry.finding)
        for memory, findings in soon.items():
            self._warned.add(memory)
            blame = f"; held by {findings[0].holder}" if findings[0].holder else ""
            text = f"memory {place(memory)} is running out: {runs_outlook(findings[0].runs_to_oom or 0)}{blame}"
            alarms.append(Alarm("oom_soon", tuple(findings), memory, text))
        return alarms


def current() -> Sweep:
    """A forked child starts afresh. So does each test under pytest, since one's leftovers must not fail the next."""
    global _sweep
    scope = (os.getpid(), os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0])
    if _sweep is None or _sweep.scope != scope:
        _sweep = Sweep(scope)
    return _sweep


def _memory(growth: RunGrowth) -> Memory:
    return growth.evidence.largest_memory


def _limit(memory: Memory, readings: Readings) -> float | None:
    """None for a limit on address space, which the curve of resident memory cannot be held against."""
    by_address = memory == HOST and readings.get(HOST.limits_address_space)
    return None if by_address else readings.get(memory.limit)


_sweep: Sweep | None = None
