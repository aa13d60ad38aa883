"""`leakcb report`: the verdict of a run as text, JSON or a web page, and as an exit code."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

from leakcb.model.secrets import without_credentials
from leakcb.report import output
from leakcb.report.reading import read_run
from leakcb.report.runs import Attempt, Group, RunData, numbers
from leakcb.report.summary import summary

JSON_FORMAT = 1
# For each word of --fail-on, whether a run has that fault.
_GATES: dict[str, Callable[[Attempt], bool]] = {
    "leak": lambda attempt: attempt.verdict == "leak",
    "growing": lambda attempt: any(group.finding.status == "growing" for group in attempt.groups),
    "unexplained": lambda attempt: attempt.has_open_growth,
    "oom": lambda attempt: any(rank.ran_out for rank in attempt.ranks),
}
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
        epilog="Exits with 1 if the run has what --fail-on names, 0 if not, and 2 if the run could not be read.",
    )
    parser.add_argument(
        "log_dir",
        metavar="LOG_DIR",
        help="a log folder, a folder of several, or one record file; a path or an fsspec URL",
    )
    parser.add_argument(
        "--fail-on",
        type=_gates,
        action="extend",
        metavar="WORDS",
        help=f"which of {','.join(_GATES)} give exit code 1; by default leak",
    )
    output.add_options(parser)
    options = parser.parse_args(arguments)
    with output.errors_as_exit_code(options.html):
        run = read_run(options.log_dir, latest=options.latest)
        output.print_safely(json.dumps(as_json(run)) if options.json else summary(run))
        if options.html:
            output.write_page(options.html, "report", run=run)
        if failed := [word for word in options.fail_on or ["leak"] if any(map(_GATES[word], run.attempts))]:
            if options.fail_on:
                print(f"leakcb: failing on {', '.join(failed)}", file=sys.stderr)
            return 1
        # A leak may be in the very record that could not be read.
        if not run.unreadable:
            return 0
    return 2


def _gates(text: str) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    for word in words:
        if word not in _GATES:
            raise argparse.ArgumentTypeError(f"{word!r} is unknown; give some of {','.join(_GATES)}")
    return words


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
        "memory": {memory: levels.as_json() for memory, levels in attempt.levels.items()},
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
