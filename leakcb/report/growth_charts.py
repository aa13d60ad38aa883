"""The charts that are not of one memory's gauges: growth by holder over time, and two runs side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from leakcb.model.sizes import MIB
from leakcb.record.entries import read_entries
from leakcb.record.lines import Entry
from leakcb.report.charts import BUCKETS, MAX_CHARTS, Chart, ChartPoint, curve, thin
from leakcb.report.comparison import Comparison
from leakcb.report.levels import level_gauge
from leakcb.report.runs import Rank

_MAX_HOLDERS = 5


def growth_charts(rank: Rank) -> Iterator[Chart]:
    """One for each memory in which something has grown by enough to matter."""
    entries = list(read_entries(rank.path))
    gains = _gains(entries)
    sizes: Counter[tuple[str, str | None]] = Counter()
    for row in rank.growth:
        sizes[row.memory, row.holder] += row.bytes
    if not sizes:  # A run that has not ended has no account yet.
        sizes.update({key: round(points[-1][1]) for key, points in gains.items()})
    grown = [key for key, size in sizes.most_common() if size >= MIB]
    for memory in list(dict.fromkeys(memory for memory, _ in grown))[:MAX_CHARTS]:
        if levels := curve(entries, level_gauge(memory) or ""):
            _, start = levels[0]
            curves = {"All growth": [(step, level - start) for step, level in levels]}
            holders = [holder for place, holder in grown if place == memory and holder]
            curves |= {holder: gains[memory, holder] for holder in holders[:_MAX_HOLDERS]}
            yield _chart(rank, memory, curves)


def comparison_charts(comparison: Comparison) -> Iterator[Chart]:
    """For each memory, the level of the rank with the highest peak in each run."""
    for memory in comparison.memories[:MAX_CHARTS]:
        curves = {}
        for side in ("new", "old"):
            ranks = comparison.sides[side].ranks
            alike = [(rank, name) for rank in ranks for name in rank.levels if comparison.name_of(name) == memory]
            rank, name = max(alike, key=lambda pair: pair[0].levels[pair[1]].peak)
            curves[side.capitalize()] = curve(list(read_entries(rank.path)), level_gauge(name) or "")
        yield _chart(rank, memory, curves)


def _gains(entries: list[Entry]) -> dict[tuple[str, str], list[ChartPoint]]:
    """By memory and holder. Each stage counts from its own start, so the earlier stages' accounts are added."""
    curves: dict[tuple[str, str], list[ChartPoint]] = {}
    closed: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        if entry["type"] not in ("gains", "growth"):
            continue
        sizes: Counter[tuple[str, str]] = Counter()
        for row in entry["rows"]:
            if row["holder"]:
                sizes[row["memory"], row["holder"]] += row["bytes"]
        for key, size in sizes.items():
            curves.setdefault(key, []).append((entry["step"], closed[key] + size))
        if entry["type"] == "growth":
            closed.update(sizes)
    return curves


def _chart(rank: Rank, memory: str, curves: dict[str, list[ChartPoint]]) -> Chart:
    thinned = {label: thin(points, BUCKETS // len(curves)) for label, points in curves.items()}
    return Chart(rank, memory, thinned, rank.step_name, limit=None, forecast=None)
