"""Memory from run to run, for the processes that made several runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from leakcb.model.findings import severity_order
from leakcb.report.runs import Attempt, Group, Rank, RunData

# Fewer runs than this make no useful curve, so they are shown only if they have a finding.
_LEAST_RUNS = 3
# A screen has room for only a few processes.
_MAX_SWEEPS = 3


@dataclass(frozen=True)
class SweepRecord:
    """The runs of one process, as its last record has them."""

    rank: Rank
    findings: list[tuple[Group, Attempt]]
    """The latest state of each finding that is about runs, the worst first."""

    @property
    def runs(self) -> int:
        return _runs_so_far(self.rank)

    @property
    def curves(self) -> Iterator[tuple[str, float | None, list[tuple[float, float]]]]:
        """For each memory: its name, its limit, and the bytes in use after the first step of each run."""
        for memory in self.rank.last["runs"]["memories"]:
            if points := [tuple(point) for point in memory["levels"] if len(point) == 2]:
                yield memory["memory"], memory["limit"], points


def sweeps(run: RunData) -> list[SweepRecord]:
    """Those with findings come first. The ranks of one job count as one process."""
    by_process: dict[tuple[str, int], list[Attempt]] = {}
    for attempt in run.attempts:
        by_process.setdefault(attempt.ranks[0].process, []).append(attempt)
    found = filter(None, map(_sweep, by_process.values()))
    return sorted(found, key=lambda sweep: (not sweep.findings, -sweep.rank.time))[:_MAX_SWEEPS]


def own_groups(attempt: Attempt, run: RunData) -> list[tuple[int, Group]]:
    """The attempt's findings with their numbers, without those that are shown once for all the runs of its process."""
    shown = {sweep.rank.process for sweep in sweeps(run)}
    in_sweep = any(rank.process in shown for rank in attempt.ranks)
    numbered = enumerate(attempt.groups, 1)
    return [(number, group) for number, group in numbered if not (in_sweep and group.is_between_runs)]


def _sweep(attempts: list[Attempt]) -> SweepRecord | None:
    """None if these attempts of one process have nothing to show."""
    latest = {}
    for attempt in attempts:
        for group in attempt.groups:
            if group.is_between_runs:
                latest[group.finding.cause, group.finding.holder] = (group, attempt)
    findings = sorted(latest.values(), key=lambda pair: severity_order(pair[0].finding))
    # Of the ranks that have seen the most runs, that of the worst finding is preferred, and then the newest.
    candidates = [group.worst.rank for group, _ in findings[:1]]
    candidates += [rank for attempt in reversed(attempts) for rank in attempt.ranks]
    recorded = [rank for rank in candidates if "runs" in rank.last]
    if not recorded:
        return None
    sweep = SweepRecord(max(recorded, key=_runs_so_far), findings)
    return sweep if findings or sweep.runs >= _LEAST_RUNS else None


def _runs_so_far(rank: Rank) -> int:
    return int(rank.last["runs"]["number"])
