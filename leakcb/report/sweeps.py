"""Memory from run to run, for the processes that made several runs."""

from __future__ import annotations

from dataclasses import dataclass

from leakcb.model.findings import place, weight_order
from leakcb.model.sizes import format_bytes
from leakcb.report.reading import Attempt, Group, Rank, RunData

# Two runs make no curve, unless they have a finding. A screen has room for only a few processes.
_LEAST_RUNS, _MAX_SWEEPS = 3, 3


@dataclass(frozen=True)
class SweepRecord:
    """The runs of one process, as its last record has them."""

    rank: Rank
    findings: list[tuple[Group, Attempt]]
    """The last word on each finding that is about runs, the worst first."""

    @property
    def runs(self) -> int:
        return int(self.rank.last["runs"]["number"])

    @property
    def curves(self) -> list[tuple[str, float | None, list[tuple[float, float]]]]:
        """For each memory: its name, its limit, and the bytes in use after the first step of each run."""
        found = [
            (each["memory"], each["limit"], [(point[0], point[1]) for point in each["levels"] if len(point) == 2])
            for each in self.rank.last["runs"]["memories"]
        ]
        return [each for each in found if each[2]]

    def facts(self) -> list[str]:
        return [
            f"Memory {place(memory)}: {format_bytes(points[0][1])} as run {points[0][0]:,.0f} began, "
            f"{format_bytes(points[-1][1])} as run {points[-1][0]:,.0f} did"
            for memory, _, points in self.curves
        ]


def sweeps(run: RunData) -> list[SweepRecord]:
    """Those with findings come first. The ranks of one job count as one process."""
    by_process: dict[tuple[str, int], list[Attempt]] = {}
    for attempt in run.attempts:
        by_process.setdefault((attempt.start["host"], attempt.start["pid"]), []).append(attempt)
    found = []
    for attempts in by_process.values():
        latest = {
            (group.worst.finding.cause, group.worst.finding.holder): (group, attempt)
            for attempt in attempts
            for group in attempt.groups
            if is_between_runs(group)
        }
        findings = sorted(latest.values(), key=lambda pair: weight_order(pair[0].worst.finding))
        ranks = [findings[0][0].ranks[0]] if findings else []
        ranks += [rank for attempt in reversed(attempts) for rank in attempt.ranks]
        if ranks := [rank for rank in ranks if "runs" in rank.last]:
            sweep = SweepRecord(max(ranks, key=lambda rank: rank.last["runs"]["number"]), findings)
            found += [sweep] if findings or sweep.runs >= _LEAST_RUNS else []
    return sorted(found, key=lambda each: (not each.findings, -each.rank.time))[:_MAX_SWEEPS]


def is_between_runs(group: Group) -> bool:
    return group.worst.finding.unit == "run"


def own_groups(attempt: Attempt, run: RunData) -> list[tuple[int, Group]]:
    """The attempt's findings with their numbers, without those that are shown once for all the runs of its process."""
    shown = {(each.rank.start["host"], each.rank.start["pid"]) for each in sweeps(run)}
    covered = any((rank.start["host"], rank.start["pid"]) in shown for rank in attempt.ranks)
    return [(n, group) for n, group in enumerate(attempt.groups, 1) if not (covered and is_between_runs(group))]
