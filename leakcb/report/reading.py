"""Finds the run records under a path, and works out what they say about each rank and each attempt."""

from __future__ import annotations

import math
import os
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import psutil

from leakcb.leaks.verdict import Interruption, Verdict, judge
from leakcb.model.evidence import UNKNOWN
from leakcb.model.findings import STATUS_ORDER, Finding, finding_from_dict, weight_order
from leakcb.model.folders import AnyPath, RemotePath, is_url, locate
from leakcb.record.entries import RecordError, is_number, printable, read_entries
from leakcb.record.lines import FILE_NAME, Entry

__all__ = ["Attempt", "FindingHistory", "Group", "Rank", "RecordError", "RunData", "read_run"]

# Both start with the most serious. Where ranks differ, the most serious one is reported for the whole job.
VERDICTS = (*STATUS_ORDER, "clean")
STATES = ("oom", "killed", "aborted", "error", "running", "unknown", "finished")
# A process on another host is taken to be running until its record has been silent for this long.
_SILENT_SECONDS = 300
# A process's start time and the time in its record come from different clocks, which drift apart.
_CLOCK_DRIFT_SECONDS = 5
# This keeps a finding short on the screen, whatever the record holds.
_MAX_CHANGES = 4


@dataclass(frozen=True)
class FindingHistory:
    """The latest state of one finding of one rank, with the step of that state."""

    finding: Finding
    step: int
    changes: list[tuple[int, str]]
    """The latest few changes of status, each with its step."""


@dataclass
class Rank:
    """One record, without its curves: those of a thousand ranks would not fit in memory."""

    path: AnyPath
    start: Entry
    step: int = 0
    time: float = 0.0
    state: str = "unknown"
    findings: dict[int, FindingHistory] = field(default_factory=dict)
    actions: dict[tuple[str, str], tuple[Entry, int]] = field(default_factory=dict)
    """By action and trigger: its first entry, and how many there are."""
    last: dict[str, Entry] = field(default_factory=dict)
    """The latest entry of each type."""
    missing: set[str] = field(default_factory=set)
    """The readings that could not be had, such as `cuda memory`."""
    unexplained: dict[str, float] = field(default_factory=dict)
    """By memory, the most bytes of growth that one stage has left unexplained."""

    @property
    def number(self) -> int:
        return int(self.start["rank"])

    @property
    def grew_to_the_limit(self) -> bool:
        """A run that is cut short never gives its own last verdict, so the judge is asked with what it recorded."""
        if self.last.get("oom", {}).get("verdict") == "leak":
            return True
        if self.state not in ("aborted", "killed", "unknown"):
            return False
        growing = [history.finding for history in self.findings.values() if history.finding.status == "growing"]
        return any(judge(UNKNOWN, self._interruption(finding)) is Verdict.LEAK for finding in growing)

    def _interruption(self, finding: Finding) -> Interruption:
        memory = "host" if finding.memory == "workers" else finding.memory
        sample = self.last.get("sample", {}).get("values", {})
        sample = {name: value for name, value in sample.items() if is_number(value)}
        limit = sample.get(f"{memory}/limit")
        used = sample.get(f"{memory}/used")
        if limit and f"{memory}/free" in sample:
            used = limit - sample[f"{memory}/free"]
        killed = self.last.get("killed", {}) if memory == "host" else {}
        has_forecast = not finding.finishes_first
        return Interruption(
            by_policy=self.state == "aborted",
            steps_left=finding.steps_to_oom if has_forecast and finding.steps_to_oom is not None else math.inf,
            seconds_left=finding.seconds_to_oom if has_forecast and finding.seconds_to_oom else math.inf,
            share_at_last_sample=_share(used, limit),
            share_at_kill=_share(killed.get("used"), killed.get("limit")),
        )


@dataclass(frozen=True)
class Group:
    """The same finding on several ranks, in two parallel lists, the worst first."""

    histories: list[FindingHistory] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)

    @property
    def worst(self) -> FindingHistory:
        return self.histories[0]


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
        return sorted(set().union(*(rank.missing for rank in self.ranks)))

    @property
    def unexplained(self) -> dict[str, float]:
        """By memory, the bytes of growth without an explanation on the rank that has most."""
        return dict(
            sorted((pair for rank in self.ranks for pair in rank.unexplained.items()), key=lambda pair: pair[1])
        )

    @cached_property
    def groups(self) -> list[Group]:
        """The findings of all ranks, the most serious first."""
        pairs = [(history, rank) for rank in self.ranks for history in rank.findings.values()]
        pairs.sort(key=lambda pair: weight_order(pair[0].finding))
        groups: dict[object, Group] = {}
        for history, rank in pairs:
            each = history.finding
            # Each rank has a device of its own, and may have its own copy of the code.
            line = each.location and (os.path.basename(each.location.file), each.location.line)
            key = (each.status, each.cause, each.memory.partition(":")[0], each.holder, line)
            group = groups.setdefault(key, Group())
            group.histories.append(history)
            group.ranks.append(rank)
        return list(groups.values())

    @property
    def verdict(self) -> str:
        if any(rank.grew_to_the_limit for rank in self.ranks):
            return "leak"
        return self.groups[0].worst.finding.status if self.groups else "clean"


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

    def latest(self) -> RunData:
        return RunData(self.path, self.attempts[-1:], self.unreadable, self.attempts[:-1])


def read_run(log_dir: str | os.PathLike[str] | RemotePath) -> RunData:
    """Read a record file, or every record at any depth under a folder. Raises `RecordError` if none can be read."""
    unreadable: list[str] = []
    try:
        path = locate(log_dir) if is_url(log_dir) else Path(os.path.expanduser(log_dir))  # type: ignore[arg-type]
        files = _remote_records(path) if isinstance(path, RemotePath) else _local_records(path, unreadable)
    except OSError as error:
        raise RecordError(f"cannot read {printable(log_dir)}: {printable(error.strerror or error)}") from None
    except ValueError as error:
        raise RecordError(printable(error)) from None
    if files is None:
        raise RecordError(f"{printable(path)} does not exist; pass the folder that leakcb named at the end of the run")
    runs: dict[tuple[AnyPath, str], list[Rank]] = {}
    for file in files:
        try:
            rank = _read_rank(file)
            runs.setdefault((rank.path.parent.parent, rank.start["run"]), []).append(rank)
        except RecordError as error:
            unreadable.append(str(error))
    if not runs:
        more = f" (and {len(unreadable) - 1:,} more like it)" if len(unreadable) > 1 else ""
        nothing = f"there is no {FILE_NAME} under {printable(path)}; pass the log_dir of a run that leakcb watched"
        raise RecordError(unreadable[0] + more if unreadable else nothing)
    attempts = [Attempt(sorted(ranks, key=lambda rank: rank.number)) for ranks in runs.values()]
    return RunData(path, sorted(attempts, key=lambda each: (each.start["time"], each.start["attempt"])), unreadable)


def numbers(ranks: Iterable[Rank]) -> list[int]:
    return sorted({rank.number for rank in ranks})


def _remote_records(path: RemotePath) -> Sequence[AnyPath] | None:
    if not path.exists():
        return None
    return [path] if path.is_file() else path.rglob(FILE_NAME)


def _local_records(path: Path, unreadable: list[str]) -> Sequence[AnyPath] | None:
    if not os.path.exists(path):
        return None
    files = _find(path, unreadable) if path.is_dir() else [path]
    # A path such as "record.jsonl" does not name the log folder above it.
    return [file if len(file.parts) > 1 and ".." not in file.parts else file.resolve() for file in files]


def _find(root: Path, unreadable: list[str]) -> Iterator[Path]:
    def failed(error: OSError) -> None:
        unreadable.append(f"cannot read {printable(error.filename)}: {error.strerror}")

    seen = set()
    for folder, inner, files in os.walk(root, onerror=failed, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # This is a link such as "latest", or a loop of links.
            inner.clear()
            continue
        seen.add(real)
        inner.sort()
        if FILE_NAME in files:
            yield Path(folder, FILE_NAME)


def _read_rank(path: AnyPath) -> Rank:
    entries = read_entries(path)
    start = next(entries)
    rank, outcome = Rank(path, start, time=start["time"]), None
    leaks_at_end: list[int] = []
    for entry in entries:
        kind = entry["type"]
        rank.last[kind], rank.step, rank.time = entry, max(rank.step, entry["step"]), entry["time"]
        if kind in ("stage", "end"):
            outcome, leaks_at_end = entry.get("outcome"), []
        elif kind == "leaks_at_end":
            leaks_at_end = entry["ids"]
        elif kind == "missing":
            rank.missing.add(entry["subject"])
        elif kind == "unexplained":
            rank.unexplained[entry["memory"]] = max(entry["bytes"], rank.unexplained.get(entry["memory"], 0))
        elif kind == "action":
            first, times = rank.actions.get(key := (entry["action"], entry["trigger"]), (entry, 0))
            rank.actions[key] = (first, times + 1)
        elif kind == "finding":
            finding, before = finding_from_dict(entry["finding"]), rank.findings.get(entry["id"])
            changes = before.changes if before else []
            if not before or before.finding.status != finding.status:
                changes = [*changes, (entry["step"], finding.status)][-_MAX_CHANGES:]
            rank.findings[entry["id"]] = FindingHistory(finding, entry["step"], changes)
    if "killed" in rank.last and outcome != "oom":
        rank.state = "killed"
    elif outcome is not None:
        rank.state = outcome if outcome in STATES else "unknown"
    elif start["host"] == socket.gethostname():
        rank.state = "running" if _is_alive(start["pid"], start["time"]) else "killed"
    elif time.time() - rank.time < _SILENT_SECONDS:
        rank.state = "running"
    if rank.state in ("killed", "unknown"):
        _conclude(rank, leaks_at_end)
    return rank


def _conclude(rank: Rank, leaks: list[int]) -> None:
    """A stream that has died of a signal gave no last verdict, so that of its last inspection stands in."""
    for number, history in rank.findings.items():
        if number in leaks and history.finding.status == "growing":
            changes = [*history.changes, (rank.step, "leak")][-_MAX_CHANGES:]
            rank.findings[number] = FindingHistory(replace(history.finding, status="leak"), history.step, changes)


def _is_alive(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        # A process that began after the record did is another one that was given the same id.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= started + _CLOCK_DRIFT_SECONDS
    except psutil.AccessDenied:
        return True
    except (psutil.Error, ValueError, OverflowError):
        return False


def _share(used: float | None, limit: float | None) -> float:
    return used / limit if used and limit else 0.0
