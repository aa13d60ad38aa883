"""What the run records say about each finding, each rank and each attempt. `reading.py` fills these in."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from leakcb.leaks.verdict import FULL_SHARE, Interruption, Verdict, judge
from leakcb.model.account import GrowthRow
from leakcb.model.evidence import UNKNOWN
from leakcb.model.findings import STATUS_ORDER, Finding, severity_order, without_forecast
from leakcb.model.folders import AnyPath
from leakcb.model.gauges import Memory
from leakcb.record.entries import is_number
from leakcb.record.lines import Entry
from leakcb.report.levels import Levels, highest

# Both start with the most serious. Where ranks differ, the most serious one is reported for the whole job.
VERDICTS = (*STATUS_ORDER, "clean")
STATES = ("oom", "killed", "aborted", "error", "running", "unknown", "finished")
# This keeps a finding short on the screen, whatever the record holds.
_MAX_CHANGES = 4


@dataclass
class FindingHistory:
    """The latest state of one finding of one rank, with the step of that state."""

    rank: Rank
    finding: Finding
    step: int = 0
    changes: list[tuple[int, str]] = field(default_factory=list)
    """The latest few changes of status, each with its step."""

    def change_to(self, finding: Finding, step: int) -> None:
        if not self.changes or finding.status != self.finding.status:
            self.changes.append((step, finding.status))
            del self.changes[:-_MAX_CHANGES]
        self.finding = finding


@dataclass(eq=False)
class Rank:
    """One record, without its curves: those of a thousand ranks would not fit in memory."""

    path: AnyPath
    start: Entry
    step: int = 0
    time: float = 0.0
    state: str = "unknown"
    findings: dict[int, FindingHistory] = field(default_factory=dict)
    actions: dict[tuple[str, str], Entry] = field(default_factory=dict)
    """By action and trigger, the first entry. Its `times` says how many entries there are."""
    last: dict[str, Entry] = field(default_factory=dict)
    """The latest entry of each type."""
    missing: set[str] = field(default_factory=set)
    """The readings that could not be had, such as `cuda memory`."""
    unexplained: dict[str, float] = field(default_factory=dict)
    """By memory, the most bytes of growth that one stage has left unexplained."""
    growth: list[GrowthRow] = field(default_factory=list)
    """The accounts of the stages that have ended, added up."""
    levels: dict[str, Levels] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return int(self.start["rank"])

    @property
    def process(self) -> tuple[str, int]:
        return self.start["host"], self.start["pid"]

    @property
    def step_name(self) -> str:
        """What the steps count: a service counts requests, and a script without steps the samples taken by a timer."""
        unit: str = self.last.get("unit", {}).get("name", "step")
        return "sample" if unit == "minute" else unit

    @property
    def readings(self) -> dict[str, float]:
        """The last sample, by gauge."""
        return numbers_in(self.last.get("sample", {}))

    @property
    def killed(self) -> Entry:
        """What the launcher saw of a kill. It is empty if the launcher saw none."""
        return self.last.get("killed", {})

    @property
    def ran_out(self) -> bool:
        """Whether an allocation failed, or the process was killed near its limit."""
        if "oom" in self.last:
            return True
        host = self.levels.get("host", Levels())
        share = max(_share(host.end, host.limit), _share(self.killed.get("used"), self.killed.get("limit")))
        return self.state in ("killed", "unknown") and (share >= FULL_SHARE or self.grew_to_the_limit)

    @property
    def grew_to_the_limit(self) -> bool:
        """A run that is cut short never gives its own last verdict, so one is worked out from what it recorded."""
        if self.last.get("oom", {}).get("verdict") == "leak":
            return True
        if self.state not in ("aborted", "killed", "unknown"):
            return False
        growing = [history.finding for history in self.findings.values() if history.finding.status == "growing"]
        return any(judge(UNKNOWN, self._interruption(finding)) is Verdict.LEAK for finding in growing)

    def _interruption(self, finding: Finding) -> Interruption:
        memory = "host" if finding.memory == "workers" else finding.memory
        sample = self.readings
        limit = sample.get(f"{memory}/limit")
        used = sample.get(f"{memory}/used")
        if limit and f"{memory}/free" in sample:
            used = limit - sample[f"{memory}/free"]
        killed = self.killed if memory == "host" else {}
        steps_left = seconds_left = math.inf
        if not finding.finishes_first:
            steps_left = math.inf if finding.steps_to_oom is None else finding.steps_to_oom
            seconds_left = finding.seconds_to_oom or math.inf
        return Interruption(
            by_policy=self.state == "aborted",
            steps_left=steps_left,
            seconds_left=seconds_left,
            share_at_last_sample=_share(used, limit),
            share_at_kill=_share(killed.get("used"), killed.get("limit")),
        )


@dataclass(frozen=True)
class Group:
    """The same finding on several ranks, the worst first."""

    histories: list[FindingHistory]

    @property
    def worst(self) -> FindingHistory:
        return self.histories[0]

    @property
    def finding(self) -> Finding:
        return self.worst.finding

    @property
    def shown(self) -> Finding:
        """A run that has finished gets no forecast of its death."""
        return without_forecast(self.finding) if self.worst.rank.state == "finished" else self.finding

    @property
    def ranks(self) -> list[Rank]:
        return [history.rank for history in self.histories]

    @property
    def is_between_runs(self) -> bool:
        return self.finding.unit == "run"


@dataclass(frozen=True)
class Attempt:
    """The ranks that share one run id: one job, or one of a monitor's several fits."""

    ranks: list[Rank]

    @property
    def log_dir(self) -> AnyPath:
        return self.ranks[0].path.parent.parent

    @property
    def start(self) -> Entry:
        return self.ranks[0].start

    @property
    def step(self) -> int:
        return max(rank.step for rank in self.ranks)

    @property
    def state(self) -> str:
        return min((rank.state for rank in self.ranks), key=STATES.index)

    @property
    def missing(self) -> list[str]:
        """The readings that some rank could not take, and in which a leak would therefore have gone unseen."""
        return sorted({subject for rank in self.ranks for subject in rank.missing})

    @property
    def unexplained(self) -> dict[str, float]:
        """By memory, the bytes of growth without an explanation on the rank that has most."""
        sizes = [pair for rank in self.ranks for pair in rank.unexplained.items()]
        return dict(sorted(sizes, key=lambda pair: pair[1]))

    @property
    def has_open_growth(self) -> bool:
        """Whether some growth that matters has neither a finding nor an explanation."""
        return any(rank.unexplained or any(row.unjudged for row in rank.growth) for rank in self.ranks)

    @property
    def most_grown(self) -> Rank:
        def grown(rank: Rank) -> tuple[bool, int]:
            return bool(rank.growth), sum(row.bytes for row in rank.growth if row.reason != "cache")

        return max(self.ranks, key=grown)

    @property
    def growth(self) -> list[GrowthRow]:
        return self.most_grown.growth

    @property
    def levels(self) -> dict[str, Levels]:
        """By memory, the highest figures of all ranks."""
        return highest(pair for rank in self.ranks for pair in rank.levels.items())

    @cached_property
    def groups(self) -> list[Group]:
        """The findings of all ranks, the most serious first."""
        histories = [history for rank in self.ranks for history in rank.findings.values()]
        same: dict[object, list[FindingHistory]] = {}
        for history in sorted(histories, key=lambda each: severity_order(each.finding)):
            finding = history.finding
            # Each rank has a device of its own, and may have its own copy of the code.
            line = finding.location and (os.path.basename(finding.location.file), finding.location.line)
            key = (finding.status, finding.cause, Memory(finding.memory).kind, finding.holder, line)
            same.setdefault(key, []).append(history)
        return list(map(Group, same.values()))

    def ranks_with(self, kind: str) -> list[Rank]:
        """The ranks that have an entry of this type, in the order in which they wrote it."""
        ranks = [rank for rank in self.ranks if kind in rank.last]
        return sorted(ranks, key=lambda rank: rank.last[kind]["time"])

    @property
    def verdict(self) -> str:
        if any(rank.grew_to_the_limit for rank in self.ranks):
            return "leak"
        return self.groups[0].finding.status if self.groups else "clean"


@dataclass(frozen=True)
class RunData:
    """All the runs that were found under `path`."""

    path: AnyPath
    attempts: list[Attempt]
    """Oldest first; never empty."""
    unreadable: list[str]
    """Why each of the other records could not be read."""
    left_out: list[Attempt] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return min((attempt.verdict for attempt in self.attempts), key=VERDICTS.index)

    @property
    def ranks(self) -> list[Rank]:
        return [rank for attempt in self.attempts for rank in attempt.ranks]


def numbers(ranks: Iterable[Rank]) -> list[int]:
    return sorted({rank.number for rank in ranks})


def numbers_in(sample: Entry) -> dict[str, float]:
    return {gauge: value for gauge, value in sample.get("values", {}).items() if is_number(value)}


def _share(used: float | None, limit: float | None) -> float:
    return used / limit if used and limit else 0.0
