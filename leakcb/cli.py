"""The command line. Each command imports what it needs, so `report` never loads torch."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

_COMMANDS = {
    "run": ("leakcb.launcher", "watch a script without editing it"),
    "report": ("leakcb.report.command", "print the verdict of a run, or write it as a web page"),
    "compare": ("leakcb.report.compare_command", "show two runs side by side, and fail if memory has risen"),
    "census": ("leakcb.report.census_command", "print what a running job holds right now"),
    "demo": ("leakcb.demo", "train a small Lightning model that leaks, and catch it"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="leakcb", description="Finds memory leaks in PyTorch runs.")
    parser.add_argument("--version", action="store_true", help="print the version")
    if list(arguments[:1]) == ["--version"]:
        from importlib.metadata import version  # Not at the top: it is slow to import.

        print(f"leakcb {version('leakcb')}")
        return 0
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    return int(importlib.import_module(_COMMANDS[command][0]).main(list(arguments[1:])))
