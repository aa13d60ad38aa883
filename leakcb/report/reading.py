"""Reads the run records under a path, and works out how each process ended."""

from __future__ import annotations

import os
import socket
import time
from dataclasses import replace

import psutil

from leakcb.model.account import GrowthRow, merged
from leakcb.model.findings import finding_from_dict
from leakcb.model.folders import AnyPath, RemotePath
from leakcb.record.entries import RecordError, printable, read_entries
from leakcb.record.lines import FILE_NAME, Entry
from leakcb.report.levels import add_sample
from leakcb.report.runs import STATES, Attempt, FindingHistory, Rank, RunData
from leakcb.report.search import find_records

# A process on another host is taken to be running until its record has been silent for this long.
_SILENT_SECONDS = 300
# A process's start time and the time in its record come from different clocks, which drift apart.
_CLOCK_DRIFT_SECONDS = 5


def read_run(log_dir: str | os.PathLike[str] | RemotePath, *, latest: bool = False) -> RunData:
    """Read a record file, or every record at any depth under a folder. Raises `RecordError` if none can be read."""
    path, files, unreadable = find_records(log_dir)
    runs: dict[tuple[AnyPath, str], list[Rank]] = {}
    for file in files:
        try:
            rank = _read_rank(file)
            runs.setdefault((file.parent.parent, rank.start["run"]), []).append(rank)
        except RecordError as error:
            unreadable.append(str(error))
    if not runs and unreadable:
        more = f" (and {len(unreadable) - 1:,} more like it)" if len(unreadable) > 1 else ""
        raise RecordError(unreadable[0] + more)
    if not runs:
        raise RecordError(
            f"there is no {FILE_NAME} under {printable(path)}; pass the log_dir of a run that leakcb watched"
        )
    attempts = [Attempt(sorted(ranks, key=lambda rank: rank.number)) for ranks in runs.values()]
    attempts.sort(key=lambda attempt: (attempt.start["time"], attempt.start["attempt"]))
    if latest:
        return RunData(path, attempts[-1:], unreadable, left_out=attempts[:-1])
    return RunData(path, attempts, unreadable)


def _read_rank(path: AnyPath) -> Rank:
    entries = read_entries(path)
    start = next(entries)
    rank = Rank(path, start, time=start["time"])
    # These two are about the latest stage only.
    outcome = None
    leaks_at_end: list[int] = []
    for entry in entries:
        _add_entry(rank, entry)
        if entry["type"] in ("stage", "end"):
            outcome = entry.get("outcome")
            leaks_at_end = []
        elif entry["type"] == "leaks_at_end":
            leaks_at_end = entry["ids"]
    rank.state = _state(rank, outcome)
    if rank.state in ("killed", "unknown"):
        # A killed process gave no last verdict, but it had noted which findings would be leaks if it ended.
        for number, history in rank.findings.items():
            if number in leaks_at_end and history.finding.status == "growing":
                history.change_to(replace(history.finding, status="leak"), rank.step)
    return rank


def _add_entry(rank: Rank, entry: Entry) -> None:
    kind = entry["type"]
    rank.last[kind] = entry
    rank.step = max(rank.step, entry["step"])
    rank.time = entry["time"]
    if kind == "sample":
        add_sample(rank.levels, rank.readings)
    elif kind == "missing":
        rank.missing.add(entry["subject"])
    elif kind == "unexplained":
        memory = entry["memory"]
        rank.unexplained[memory] = max(entry["bytes"], rank.unexplained.get(memory, 0))
    elif kind == "growth":
        rank.growth = merged([*rank.growth, *(GrowthRow(**row) for row in entry["rows"])])
    elif kind == "action":
        first = rank.actions.setdefault((entry["action"], entry["trigger"]), {**entry, "times": 0})
        first["times"] += 1
    elif kind == "finding":
        finding = finding_from_dict(entry["finding"])
        history = rank.findings.setdefault(entry["id"], FindingHistory(rank, finding))
        history.step = entry["step"]
        history.change_to(finding, history.step)


def _state(rank: Rank, outcome: str | None) -> str:
    """One of `STATES`. `outcome` is how the latest stage ended, or None if its end was not recorded."""
    if "killed" in rank.last and outcome != "oom":
        return "killed"
    if outcome is not None:
        return outcome if outcome in STATES else "unknown"
    host, pid = rank.process
    if host == socket.gethostname():
        return "running" if _is_alive(pid, rank.start["time"]) else "killed"
    return "running" if time.time() - rank.time < _SILENT_SECONDS else "unknown"


def _is_alive(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        # A process that began after the record did is another one that was given the same id.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= started + _CLOCK_DRIFT_SECONDS
    except psutil.AccessDenied:
        return True
    except (psutil.Error, ValueError, OverflowError):
        return False
