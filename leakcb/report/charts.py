"""Chooses what the page draws, and thins it, so that its size depends on neither the steps nor the ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from leakcb.record.entries import is_number, printable, read_entries
from leakcb.record.lines import Entry
from leakcb.report.levels import Levels, add_sample
from leakcb.report.runs import Attempt, FindingHistory, Rank, numbers_in
from leakcb.report.summary import MAX_FINDINGS
from leakcb.report.sweeps import SweepRecord

T = TypeVar("T")
ChartPoint = tuple[float, float]

# These bound the size of the page.
MAX_CHARTS = 4
_MAX_OTHERS = 6
_MAX_EPOCH_MARKS = 24
_MAX_ACTION_MARKS = 100
# A curve keeps two points for each bucket. The curves in the background get fewer buckets.
BUCKETS = 200
_BACKGROUND_BUCKETS = 40
# Of these, the first that a record has is the main curve: the forecast starts from it.
_GAUGES = {
    "host": {"host/total": "With workers", "host/used": "In use", "host/live_heap": "Live heap"},
    "shm": {"shm/used": "In use"},
    "handles": {"handles/files": "Open files", "handles/threads": "Threads"},
}
_DEVICE_GAUGES = {"allocated": "Allocated", "reserved": "Reserved", "driver": "Driver"}


@dataclass(frozen=True)
class Chart:
    """One memory of one rank."""

    rank: Rank
    memory: str
    curves: dict[str, list[ChartPoint]]
    axis: str
    """What the horizontal axis counts, such as `step` or `run`."""
    limit: float | None
    forecast: tuple[ChartPoint, ChartPoint] | None
    findings: Sequence[tuple[int, int, str]] = ()
    """Each change of status, as its step, the finding's number on the page, and the new status."""
    others: Sequence[list[ChartPoint]] = ()
    """The first curve, on some other ranks."""
    peak: Sequence[ChartPoint] = ()
    """The high-water mark, which sees what the samples between steps do not."""
    epochs: Sequence[int] = ()
    epoch_count: int = 0
    actions: Sequence[int] = ()
    death: ChartPoint | None = None
    beyond_end: float | None = None
    """A finished run has no forecast. This is the step at which a longer one would reach the limit."""

    @property
    def main(self) -> list[ChartPoint]:
        return next(iter(self.curves.values()))

    @property
    def draws_peak(self) -> bool:
        """A high peak would flatten the slope of a finding, so there only the legend has it."""
        ceiling = 2 * max(value for line in self.curves.values() for _, value in line)
        return bool(self.peak) and not (self.findings and self.peak[-1][1] > ceiling)

    @property
    def points(self) -> list[ChartPoint]:
        """All that the axes must have room for."""
        lines = [*self.curves.values(), *self.others, self.peak if self.draws_peak else (), self.forecast or ()]
        return [point for line in lines for point in line] + ([self.death] if self.death else [])

    def views(self) -> list[Chart]:
        """A distant limit would flatten the curves, so it gets a second view, from afar."""
        near = replace(self, forecast=None, limit=None, beyond_end=None)
        first_step, _ = self.main[0]
        last_step, _ = self.main[-1]
        is_high = self.limit is not None and self.limit > 2 * max(value for _, value in near.points)
        is_late = self.forecast and self.forecast[1][0] - last_step > 2 * (last_step - first_step)
        if not is_high and not is_late:
            return [self]
        main_only = {next(iter(self.curves)): thin(self.main, _BACKGROUND_BUCKETS)}
        far = replace(self, curves=main_only, others=(), epochs=(), findings=(), actions=(), peak=())
        return [near, far]


def leading_rank(attempt: Attempt) -> Rank:
    """The rank to look at first: that of the worst finding, else one that died of memory, else the fullest."""
    if attempt.groups:
        return attempt.groups[0].worst.rank
    return max(attempt.ranks, key=lambda rank: ("oom" in rank.last, rank.killed.get("used") or 0, _bytes_used(rank)))


def charts(attempt: Attempt) -> list[Chart]:
    """The memories that have findings come first, and then those of the leading rank."""
    read = functools.cache(lambda rank: list(read_entries(rank.path)))
    leader = leading_rank(attempt)
    wanted = [(group.worst.rank, _drawn_in(group.finding.memory)) for group in attempt.groups[:MAX_FINDINGS]]
    wanted += [(leader, memory) for memory in [*_devices(leader), "host"]]
    chosen = list(dict.fromkeys(wanted))[:MAX_CHARTS]
    return list(filter(None, (_chart(attempt, rank, memory, read) for rank, memory in chosen)))


def sweep_charts(sweep: SweepRecord) -> Iterator[Chart]:
    for memory, limit, points in list(sweep.curves)[:MAX_CHARTS]:
        marks = []
        forecasts = []
        for number, (group, _) in enumerate(sweep.findings[:MAX_FINDINGS], 1):
            finding = group.finding
            if finding.memory != memory:
                continue
            marks.append((sweep.runs, number, finding.status))
            if limit and finding.runs_to_oom is not None:
                forecasts.append((points[-1], (sweep.runs + finding.runs_to_oom + 1, limit)))
        yield Chart(
            rank=sweep.rank,
            memory=memory,
            curves={"In use as the run began": thin(points, BUCKETS)},
            axis="run",
            limit=limit,
            forecast=min(forecasts, default=None),
            findings=marks,
        )


def thin(points: list[ChartPoint], buckets: int) -> list[ChartPoint]:
    """Keep the ends, and the lowest and highest point of each span of steps, so that no spike is lost."""
    if len(points) <= 2 * buckets:
        return points
    steps = [step for step, _ in points]
    start = min(steps)
    width = (max(steps) - start) / buckets or 1
    spans: dict[float, list[int]] = {}
    for index, step in enumerate(steps):
        spans.setdefault((step - start) // width, []).append(index)
    values = [value for _, value in points]
    kept = {0, len(points) - 1}
    for span in spans.values():
        kept.add(min(span, key=values.__getitem__))
        kept.add(max(span, key=values.__getitem__))
    return [points[index] for index in sorted(kept)]


def _chart(attempt: Attempt, rank: Rank, memory: str, read: Callable[[Rank], list[Entry]]) -> Chart | None:
    """None if the rank has no reading of this memory."""
    entries = read(rank)
    curves = _curves(entries, memory)
    if not curves:
        return None
    main = next(iter(curves.values()))
    # At a kill, the launcher has recorded the host's level and limit from outside.
    killed = rank.killed if memory == "host" else {}
    limit = killed.get("limit")
    limits = curve(entries, f"{memory}/limit")
    if limits and not limit:
        _, limit = limits[-1]
    death = None
    if rank.state in ("killed", "oom"):
        death = (rank.step, killed.get("used") or main[-1][1])
    marks = []
    forecasts = []
    for number, history in _histories(attempt, rank, memory):
        marks += [(step, number, status) for step, status in history.changes]
        if limit and history.finding.steps_to_oom is not None:
            start = min(reversed(main), key=lambda point: abs(point[0] - history.step))
            forecasts.append((start, (history.step + history.finding.steps_to_oom, limit)))
    forecast = min(forecasts, key=lambda line: line[1], default=None)
    has_finished = rank.state == "finished"
    return Chart(
        rank=rank,
        memory=memory,
        curves={label: thin(points, BUCKETS) for label, points in curves.items()},
        axis=rank.step_name,
        limit=limit,
        forecast=None if has_finished else forecast,
        beyond_end=forecast[1][0] if forecast and has_finished else None,
        findings=sorted(marks),
        others=_other_ranks(attempt, rank, memory, read),
        peak=thin(_peaks(entries, memory), _BACKGROUND_BUCKETS),
        epochs=_marked_steps(entries, "epoch", rank.step, _MAX_EPOCH_MARKS),
        epoch_count=max(entry.get("epoch", 0) for entry in entries),
        actions=_marked_steps(entries, "action", rank.step, _MAX_ACTION_MARKS),
        death=death,
    )


def _histories(attempt: Attempt, rank: Rank, memory: str) -> Iterator[tuple[int, FindingHistory]]:
    """The rank's findings in this memory, each with its number on the page."""
    for number, group in enumerate(attempt.groups[:MAX_FINDINGS], 1):
        own = [history for history in group.histories if history.rank is rank]
        if own and _drawn_in(own[0].finding.memory) == memory and not group.is_between_runs:
            yield number, own[0]


def _other_ranks(
    attempt: Attempt, rank: Rank, memory: str, read: Callable[[Rank], list[Entry]]
) -> list[list[ChartPoint]]:
    """The main curve of the same memory on a few other ranks, from the emptiest to the fullest."""
    others = sorted((other for other in attempt.ranks if other is not rank), key=_bytes_used)
    found = []
    for other in _spread(others, _MAX_OTHERS):
        # Another rank's device has another number.
        candidates = [memory] if memory in _GAUGES else _devices(other)
        if candidates:
            curves = list(_curves(read(other), candidates[0]).values())
            found += [thin(points, _BACKGROUND_BUCKETS) for points in curves[:1]]
    return found


def _curves(entries: list[Entry], memory: str) -> dict[str, list[ChartPoint]]:
    """The memory's curves that have points, by label."""
    labels = _GAUGES.get(memory) or {f"{memory}/{name}": label for name, label in _DEVICE_GAUGES.items()}
    curves = {label: curve(entries, gauge) for gauge, label in labels.items()}
    return {label: points for label, points in curves.items() if points}


def curve(entries: list[Entry], gauge: str) -> list[ChartPoint]:
    if gauge == "host/total":
        # No record has this gauge. It is the sum of the process and its workers, if there are any.
        workers = dict(curve(entries, "workers/private"))
        if not any(workers.values()):
            return []
        return [(step, used + workers.get(step, 0)) for step, used in curve(entries, "host/used")]
    readings = [(entry["step"], entry["values"].get(gauge)) for entry in entries if entry["type"] == "sample"]
    return [(step, float(value)) for step, value in readings if is_number(value)]


def _peaks(entries: list[Entry], memory: str) -> list[ChartPoint]:
    """The peak so far at each sample, as the report's figures count it."""
    memories: dict[str, Levels] = {}
    points: list[ChartPoint] = []
    for entry in entries:
        if entry["type"] == "sample":
            add_sample(memories, numbers_in(entry))
            if memory in memories and memories[memory].high_water:
                points.append((entry["step"], memories[memory].peak))
    return points


def _drawn_in(memory: str) -> str:
    """The workers have no chart of their own."""
    return "host" if memory == "workers" else memory


def _devices(rank: Rank) -> list[str]:
    """The rank's devices, the fullest first. One chart is left for the host."""
    readings = rank.readings
    gauges = [gauge for gauge in readings if gauge.endswith("/allocated")]
    gauges.sort(key=readings.__getitem__, reverse=True)
    return [printable(gauge.removesuffix("/allocated")) for gauge in gauges[: MAX_CHARTS - 1]]


def _bytes_used(rank: Rank) -> float:
    return sum(value for gauge, value in rank.readings.items() if gauge.endswith(("/used", "/allocated")))


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Pick `most` items evenly, including both ends."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def _marked_steps(entries: list[Entry], kind: str, last_step: int, most: int) -> list[int]:
    """The steps of about `most` entries of this type, spaced evenly over the run."""
    steps = [entry["step"] for entry in entries if entry["type"] == kind]
    if len(steps) > most:
        last_in_bucket = {step * most // max(1, last_step): step for step in steps}
        steps = list(last_in_bucket.values())
    return _spread(sorted(set(steps)), most + 1)
