"""`leakcb census`: what a running job holds, asked for through its log folder."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
import time

from leakcb.model.findings import format_duration
from leakcb.model.folders import AnyPath, create_empty, is_url
from leakcb.model.tables import holders_table
from leakcb.record import lines
from leakcb.record.entries import RecordError, printable
from leakcb.report import summary
from leakcb.report.output import print_safely
from leakcb.report.reading import read_run
from leakcb.report.runs import Rank, RunData

_TIMEOUT_SECONDS = 20.0
# A job looks into an object store only twice a minute.
_REMOTE_TIMEOUT_SECONDS = 90.0
_POLL_SECONDS = 0.25
# A run that ended this recently may be one of a sweep, whose next is about to begin.
_BETWEEN_RUNS_SECONDS = 3.0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="leakcb census",
        description="Print what a watched job holds right now, for each rank.",
        epilog="Exits with 0 if every rank answered, and with 2 if the job has ended or did not answer in time.",
    )
    parser.add_argument("log_dir", metavar="LOG_DIR", help="the job's log folder; a path or an fsspec URL")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        help=f"how long to wait; by default {_TIMEOUT_SECONDS:.0f}, or {_REMOTE_TIMEOUT_SECONDS:.0f} for a URL",
    )
    options = parser.parse_args(arguments)
    timeout = options.timeout
    if timeout is None:
        timeout = _REMOTE_TIMEOUT_SECONDS if is_url(options.log_dir) else _TIMEOUT_SECONDS
    if not 0 < timeout < math.inf:
        parser.error(f"--timeout is {timeout:g}; pass a number of seconds above 0")
    try:
        run, answered, silent = _ask(options.log_dir, timeout)
    except RecordError as error:
        print(f"leakcb: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        reason = printable(error.strerror or error)
        problem = f"cannot leave a request in {printable(options.log_dir)} ({reason})"
        print(f"leakcb: {problem}; ask as a user who may write there", file=sys.stderr)
        return 2
    blocks = [_table(rank, rank.last["census"], "holds") for rank in answered]
    if silent:
        blocks.append(
            f"leakcb: {summary.name_ranks(silent)} did not answer within {format_duration(timeout)}. A job answers at "
            "its next step, so it may be idle, stuck or in a long step; --timeout waits longer."
        )
    elif not answered:
        newest = run.attempts[-1]
        silent = newest.ranks
        blocks.append(f"leakcb: the job has ended. {'. '.join(summary.facts(newest))}.")
    blocks += map(_last_holders, silent)
    print_safely("\n\n".join(blocks))
    return 2 if silent else 0


def _ask(log_dir: str, timeout: float) -> tuple[RunData, list[Rank], list[Rank]]:
    """The records, the ranks that have answered, and those that are running and have not."""
    deadline = time.monotonic() + timeout
    # By the record of each rank that was asked, the census that it had before.
    asked: dict[AnyPath, lines.Entry | None] = {}
    try:
        while True:
            began = time.monotonic()
            run = read_run(log_dir)
            ranks = [rank for attempt in run.attempts for rank in attempt.ranks]
            answered = [rank for rank in ranks if rank.path in asked and rank.last.get("census") != asked[rank.path]]
            # A record from another host that has long been silent may be a dead job's, so only the latest counts.
            running = [rank for rank in ranks if rank.state == "running"]
            running += [rank for rank in run.attempts[-1].ranks if rank.state == "unknown"]
            silent = [rank for rank in running if rank not in answered]
            has_just_written = any(0 <= time.time() - rank.time < _BETWEEN_RUNS_SECONDS for rank in ranks)
            may_still_answer = silent or (has_just_written and not answered)
            if not may_still_answer or began >= deadline:
                return run, answered, silent
            for rank in silent:
                if rank.path not in asked:
                    asked[rank.path] = rank.last.get("census")
                    create_empty(rank.path.parent / lines.CENSUS_REQUEST)
            time.sleep(max(_POLL_SECONDS, time.monotonic() - began))
    finally:
        for path in asked:
            with contextlib.suppress(OSError):
                (path.parent / lines.CENSUS_REQUEST).unlink(missing_ok=True)


def _last_holders(rank: Rank) -> str:
    entries = [rank.last[kind] for kind in ("holders", "census") if kind in rank.last]
    if not entries:
        return f"The record of rank {rank.number} names no holders."
    entry = max(entries, key=lambda entry: entry["time"])
    # A census has notes of its own, which take the place of this one.
    entry = {"notes": ["A record has only the largest holders, so the total may be short."], **entry}
    return _table(rank, entry, "last recorded these holders")


def _table(rank: Rank, entry: lines.Entry, verb: str) -> str:
    holders = sorted(entry["holders"], key=lambda each: -each["bytes"])
    table = holders_table(holders, entry["notes"])
    host, pid = rank.process
    heading = f"At {rank.step_name} {entry['step']:,}, rank {rank.number} (pid {pid} on {host}) {verb}:"
    return "\n  ".join([heading, *table.lines()])
