"""Chooses what the page draws, and thins it, so that its size depends on neither the steps nor the ranks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from leakcb.model.folders import AnyPath
from leakcb.record.entries import is_number, printable, read_entries
from leakcb.record.lines import Entry
from leakcb.report.reading import Attempt, Rank
from leakcb.report.summary import MAX_FINDINGS
from leakcb.report.sweeps import SweepRecord, is_between_runs

T = TypeVar("T")
ChartPoint = tuple[float, float]

# These bound the size of the page. A curve keeps two points for each bucket.
_MAX_CHARTS = 4
_MAX_OTHERS = 6
_MAX_EPOCH_MARKS, _MAX_ACTION_MARKS = 24, 100
_BUCKETS, _OTHER_BUCKETS = 200, 40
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
    others: list[list[ChartPoint]]
    """The first curve, on some other ranks."""
    limit: float | None
    forecast: tuple[ChartPoint, ChartPoint] | None
    epochs: list[int]
    epoch_count: int
    findings: list[tuple[int, int, str]]
    """Each change of status, as its step, the finding's number on the page, and the new status."""
    actions: list[int]
    death: ChartPoint | None
    axis: str = "Step"
    peak: Sequence[ChartPoint] = ()
    """The high-water mark, which sees what the samples between steps do not."""

    @property
    def main(self) -> list[ChartPoint]:
        return next(iter(self.curves.values()))

    @property
    def values(self) -> list[float]:
        # A high peak would flatten the slope of a finding, so there it may lie above the drawing.
        peak = () if self.findings else self.peak
        curves = (*self.curves.values(), *self.others, peak, [self.death] if self.death else [])
        return [value for curve in curves for _, value in curve]

    def views(self) -> list[Chart]:
        """A distant limit would flatten the curves, so it gets a second view, from afar."""
        first, last = self.main[0][0], self.main[-1][0]
        high = self.limit is not None and self.limit > 2 * max(self.values)
        late = self.forecast is not None and self.forecast[1][0] - last > 2 * (last - first)
        if not high and not late:
            return [self]
        near = dataclasses.replace(self, forecast=None, limit=None)
        label = next(iter(self.curves))
        bare = dataclasses.replace(self, others=[], epochs=[], findings=[], actions=[], peak=())
        return [near, dataclasses.replace(bare, curves={label: thin(self.main, _OTHER_BUCKETS)})]


def leading_rank(attempt: Attempt) -> Rank:
    """The rank to look at first: that of the worst finding, else one that died of memory, else the fullest."""
    if attempt.groups:
        return attempt.groups[0].ranks[0]
    return max(attempt.ranks, key=lambda rank: ("oom" in rank.last, _killed(rank).get("used") or 0, _use(rank)))


def charts(attempt: Attempt) -> list[Chart]:
    read = functools.cache(lambda path: list(read_entries(path)))
    first = leading_rank(attempt)
    wanted = [(group.ranks[0], _memory(group.worst.finding.memory)) for group in attempt.groups[:MAX_FINDINGS]]
    wanted += [(first, memory) for memory in (*_devices(first), "host")]
    unique = list({(rank.path, memory): (rank, memory) for rank, memory in wanted}.values())
    return [chart for rank, memory in unique[:_MAX_CHARTS] if (chart := _chart(attempt, rank, memory, read))]


def sweep_charts(sweep: SweepRecord) -> list[Chart]:
    found = []
    for memory, limit, points in sweep.curves[:_MAX_CHARTS]:
        own = [(n, group.worst.finding) for n, (group, _) in enumerate(sweep.findings[:MAX_FINDINGS], 1)]
        own = [(number, finding) for number, finding in own if finding.memory == memory]
        marks = [(sweep.runs, number, str(finding.status)) for number, finding in own]
        left = min((finding.runs_to_oom for _, finding in own if finding.runs_to_oom is not None), default=None)
        forecast = (points[-1], (sweep.runs + left + 1.0, limit)) if limit and left is not None else None
        curves = {"In use as the run began": thin(points, _BUCKETS)}
        found.append(Chart(sweep.rank, memory, curves, [], limit, forecast, [], 0, marks, [], None, "Run"))
    return found


def thin(points: list[ChartPoint], buckets: int) -> list[ChartPoint]:
    """Keep the ends, and the lowest and highest point of each span of steps, so that no spike is lost."""
    if len(points) <= 2 * buckets:
        return points
    steps = [step for step, _ in points]
    start, width = min(steps), (max(steps) - min(steps)) / buckets or 1
    spans: dict[float, list[int]] = {}
    for index, step in enumerate(steps):
        spans.setdefault((step - start) // width, []).append(index)
    kept = {pick(span, key=lambda index: points[index][1]) for span in spans.values() for pick in (min, max)}
    return [points[index] for index in sorted({0, *kept, len(points) - 1})]


def _chart(attempt: Attempt, rank: Rank, memory: str, read: Callable[[AnyPath], list[Entry]]) -> Chart | None:
    entries = read(rank.path)
    curves = {label: points for gauge, label in _gauges(memory).items() if (points := _curve(entries, gauge))}
    if not curves:
        return None
    main = next(iter(curves.values()))
    limit = next((value for _, value in reversed(_curve(entries, f"{memory}/limit"))), None)
    killed = _killed(rank) if memory == "host" else {}
    limit = killed.get("limit") or limit
    others = []
    for other in _spread(sorted((each for each in attempt.ranks if each is not rank), key=_use), _MAX_OTHERS):
        twins = [memory] if memory in _GAUGES else _devices(other)[:1]  # Another rank's device has another number.
        found = (_curve(read(other.path), gauge) for twin in twins for gauge in _gauges(twin))
        if curve := next(filter(None, found), None):
            others.append(thin(curve, _OTHER_BUCKETS))
    findings, forecasts = [], []
    for number, group in enumerate(attempt.groups[:MAX_FINDINGS], 1):
        latest = next((latest for latest, each in zip(group.histories, group.ranks, strict=True) if each is rank), None)
        if latest and _memory(latest.finding.memory) == memory and not is_between_runs(group):
            findings += [(step, number, status) for step, status in latest.changes]
            if limit and latest.finding.steps_to_oom is not None:
                start = min(reversed(main), key=lambda point: abs(point[0] - latest.step))
                forecasts.append((start, (float(latest.step + latest.finding.steps_to_oom), limit)))
    epochs = [entry for entry in entries if entry["type"] == "epoch"]
    died = rank.state in ("killed", "oom")
    return Chart(
        rank,
        memory,
        {label: thin(points, _BUCKETS) for label, points in curves.items()},
        others,
        limit,
        min(forecasts, key=lambda line: line[1], default=None),
        _spaced([entry["step"] for entry in epochs], rank.step, _MAX_EPOCH_MARKS),
        max((entry["epoch"] for entry in epochs), default=0),
        sorted(findings),
        _spaced([entry["step"] for entry in entries if entry["type"] == "action"], rank.step, _MAX_ACTION_MARKS),
        (rank.step, killed.get("used") or main[-1][1]) if died else None,
        {"request": "Request", "minute": "Sample"}.get(rank.last.get("unit", {}).get("name", ""), "Step"),
        thin(_curve(entries, f"{memory}/peak"), _OTHER_BUCKETS),
    )


def _curve(entries: list[Entry], gauge: str) -> list[ChartPoint]:
    samples = [(entry["step"], entry["values"]) for entry in entries if entry["type"] == "sample"]
    if gauge != "host/total":
        return [(step, float(values[gauge])) for step, values in samples if is_number(values.get(gauge))]
    workers = dict(_curve(entries, "workers/private"))
    if not any(workers.values()):
        return []
    return [(step, used + workers.get(step, 0)) for step, used in _curve(entries, "host/used")]


def _gauges(memory: str) -> dict[str, str]:
    return _GAUGES.get(memory) or {f"{memory}/{what}": label for what, label in _DEVICE_GAUGES.items()}


def _memory(name: str) -> str:
    return "host" if name == "workers" else name


def _values(rank: Rank) -> dict[str, float]:
    values = rank.last.get("sample", {}).get("values", {})
    return {gauge: value for gauge, value in values.items() if is_number(value)}


def _devices(rank: Rank) -> list[str]:
    """The rank's devices, the fullest first."""
    values = _values(rank)
    gauges = sorted((gauge for gauge in values if gauge.endswith("/allocated")), key=lambda gauge: -values[gauge])
    return [printable(gauge.removesuffix("/allocated")) for gauge in gauges[: _MAX_CHARTS - 1]]


def _use(rank: Rank) -> float:
    return sum(value for gauge, value in _values(rank).items() if gauge.endswith(("/used", "/allocated")))


def _killed(rank: Rank) -> Entry:
    return rank.last.get("killed", {})


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Pick `most` items evenly, including both ends."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def _spaced(steps: list[int], span: int, most: int) -> list[int]:
    """About `most` of the steps, spaced evenly over the `span` steps of the run."""
    if len(steps) > most:
        steps = list({step * most // max(1, span): step for step in steps}.values())
    return _spread(sorted(set(steps)), most + 1)
