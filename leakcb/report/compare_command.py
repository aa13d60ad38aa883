"""`leakcb compare`: two runs side by side, and an exit code that says whether the new one needs more memory."""

from __future__ import annotations

import argparse
import json
import re
import textwrap
from typing import Any

from leakcb.model.secrets import without_credentials
from leakcb.report import output
from leakcb.report.comparison import Change, Comparison
from leakcb.report.reading import read_run

JSON_FORMAT = 1


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="leakcb compare",
        description="Show two runs side by side, by memory and by holder.",
        epilog="Exits with 1 if a memory's peak or end has risen by more than the tolerance, 0 if not, "
        "and 2 if a run could not be read.",
    )
    parser.add_argument("old", metavar="OLD", help="the log folder to compare with; a path or an fsspec URL")
    parser.add_argument("new", metavar="NEW", help="the log folder to judge")
    parser.add_argument("--tolerance", type=_share, default="10%", metavar="PERCENT", help="by default 10%%")
    output.add_options(parser)
    options = parser.parse_args(arguments)
    with output.errors_as_exit_code(options.html):
        old, new = (read_run(folder, latest=options.latest) for folder in (options.old, options.new))
        comparison = Comparison(old, new, options.tolerance)
        output.print_safely(json.dumps(_as_json(comparison)) if options.json else _as_text(comparison))
        if options.html:
            output.write_page(options.html, "comparison", comparison=comparison)
        if comparison.fails:
            return 1
        if not old.unreadable and not new.unreadable:
            return 0
    return 2


def _share(text: str) -> float:
    """A bare number is refused, since 0.5 may mean half or half a percent."""
    if not re.fullmatch(r"\d{1,9}(\.\d+)?%", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage; write it like 10% or 2.5%")
    return float(text[:-1]) / 100


def _as_text(comparison: Comparison) -> str:
    blocks = ["\n  ".join([f"leakcb: {comparison.headline}", *comparison.descriptions(), *comparison.notes()])]
    blocks += [textwrap.indent("\n".join(table.lines()), "  ") for table in comparison.tables().values()]
    return "\n\n".join(blocks)


def _as_json(comparison: Comparison) -> dict[str, Any]:
    """Public: see docs/report.md. Fields may be added; anything else needs a new format."""

    def row(change: Change, key: str) -> dict[str, Any]:
        return {"memory": change.memory, key: change.name, "old": change.old, "new": change.new}

    sides = {
        name: {"log_dir": without_credentials(str(run.path)), "verdict": run.verdict, "state": run.attempts[-1].state}
        for name, run in comparison.sides.items()
    }
    return {
        "format": JSON_FORMAT,
        "fails": comparison.fails,
        "tolerance": comparison.tolerance,
        **sides,
        "levels": [row(change, "level") | {"fails": change.fails} for change in comparison.levels],
        "holders": [row(change, "holder") for change in comparison.holders],
        "notes": comparison.notes(),
    }
