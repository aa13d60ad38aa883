"""The command line. Each command imports what it needs, so `report` never loads torch."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

_COMMANDS = {
    "run": ("leakcb.launcher", "watch a script without editing it"),
    "report": ("leakcb.report.command", "print the verdict of a run, or write it as a web page"),
    "census": ("leakcb.report.census_command", "print what a running job holds right now"),
    "demo": ("leakcb.demo", "train a small Lightning model that leaks, and catch it"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="leakcb", description="Finds memory leaks in PyTorch runs.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    return int(importlib.import_module(_COMMANDS[command][0]).main(list(arguments[1:])))
