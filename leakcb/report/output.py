"""What the commands that read records share: their options, their printing and their errors."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from leakcb.record.entries import RecordError, printable


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--latest", action="store_true", help="take only the newest run in a folder")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page that works offline")


@contextlib.contextmanager
def errors_as_exit_code(page: Path | None) -> Iterator[None]:
    """Print the error and go on after the block, where the command returns 2. A traceback would exit with 1."""
    try:
        yield
    except RecordError as error:
        print(f"leakcb: {error}", file=sys.stderr)
    except OSError as error:
        target = printable(error.filename or page or "the report")
        print(f"leakcb: cannot write {target} ({error.strerror}); choose another place", file=sys.stderr)


def print_safely(text: str) -> None:
    """Neither a narrow encoding nor `| head` may turn the verdict into a traceback, whose exit code means a leak."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def write_page(path: Path, template: str, **values: object) -> None:
    from leakcb.report.page import render  # Importing matplotlib takes longer than the rest of the command.

    text = render(template, **values)
    path = Path(os.path.expanduser(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"leakcb: wrote {printable(path)}", file=sys.stderr)
