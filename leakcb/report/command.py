"""`leakcb report`: the verdict of a run as text, JSON or a web page, and as an exit code."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from leakcb.model.secrets import without_credentials
from leakcb.record.entries import RecordError, printable
from leakcb.report.reading import read_run
from leakcb.report.runs import Attempt, Group, RunData, numbers
from leakcb.report.summary import summary

JSON_FORMAT = 1
# The fields are listed so that a new field of `Finding` does not become public here by accident.
_FINDING_FIELDS = (
    "status",
    "cause",
    "memory",
    "holder",
    "location",
    "bytes_per_step",
    "steps_to_oom",
    "explanation",
    "fix",
)
_OOM_FIELDS = ("step", "verdict", "cause", "memory", "message", "asked", "parts")
# These are given only for a finding whose rate is not by the step.
_UNIT_FIELDS = ("unit", "bytes_per_unit", "runs_to_oom")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="leakcb report",
        description="Print the verdict of a finished, running or killed job, over all its ranks.",
        epilog="Exits with 1 if there was a leak, 0 if not, and 2 if the run could not be read.",
    )
    parser.add_argument(
        "log_dir",
        metavar="LOG_DIR",
        help="a log folder, a folder of several, or one record file; a path or an fsspec URL",
    )
    parser.add_argument("--latest", action="store_true", help="judge only the newest run under LOG_DIR")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page that works offline")
    options = parser.parse_args(arguments)
    try:
        run = read_run(options.log_dir)
        if options.latest:
            run = run.latest()
        print_safely(json.dumps(as_json(run)) if options.json else summary(run))
        if options.html:
            _write_page(run, options.html)
    except RecordError as error:
        print(f"leakcb: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        target = printable(error.filename or options.html or "the report")
        print(f"leakcb: cannot write {target} ({error.strerror}); choose another place", file=sys.stderr)
        return 2
    if run.verdict == "leak":
        return 1
    # A leak may be in the very record that could not be read.
    return 2 if run.unreadable else 0


def as_json(run: RunData) -> dict[str, Any]:
    """Public: see docs/report.md. Fields may be added; anything else needs a new format."""
    runs = [_attempt_json(attempt) for attempt in run.attempts]
    return {"format": JSON_FORMAT, "verdict": run.verdict, "runs": runs, "unreadable": run.unreadable}


def _attempt_json(attempt: Attempt) -> dict[str, Any]:
    result = {
        "run": attempt.start["run"],
        "log_dir": without_credentials(str(attempt.log_dir)),
        "verdict": attempt.verdict,
        "state": attempt.state,
        "step": attempt.step,
        "ranks": attempt.start["ranks"],
        "ranks_read": len(numbers(attempt.ranks)),
        "findings": list(map(_finding_json, attempt.groups)),
        "growth": [dataclasses.asdict(row) for row in attempt.growth],
        "missing": attempt.missing,
    }
    if attempt.unexplained:
        result["unexplained"] = attempt.unexplained
    if failed := attempt.ranks_with("oom"):
        entry = failed[0].last["oom"]
        result["oom"] = {"rank": failed[0].number} | {name: entry[name] for name in _OOM_FIELDS}
    return result


def _finding_json(group: Group) -> dict[str, Any]:
    fields = dataclasses.asdict(group.finding)
    fields["location"] = _location_json(fields["location"])
    names = _FINDING_FIELDS if group.finding.unit == "step" else _FINDING_FIELDS + _UNIT_FIELDS
    return {name: fields[name] for name in names} | {"ranks": numbers(group.ranks)}


def _location_json(location: dict[str, Any] | None) -> dict[str, Any] | None:
    """Without the fields that are set only in a notebook or a library."""
    if location is None:
        return None
    location["caller"] = _location_json(location["caller"])
    return {name: value for name, value in location.items() if value or name not in ("cell", "package", "caller")}


def print_safely(text: str) -> None:
    """Neither a narrow encoding nor `| head` may turn the verdict into a traceback, whose exit code means a leak."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write_page(run: RunData, path: Path) -> None:
    from leakcb.report.page import page  # Importing matplotlib takes longer than the rest of the command.

    text = page(run)
    path = Path(os.path.expanduser(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"leakcb: wrote {printable(path)}", file=sys.stderr)
