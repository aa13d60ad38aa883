"""Which names the script's code uses: a clue to what kind of loop is still to come."""

from __future__ import annotations

import functools
import re
import sys

from leakcb.support import frames, signals, user_code

_STRING = r"""(\"{3}|'{3}|"|')(?:\\.|[^\\])*?\1"""
# Comments and strings are matched too, so that the words in them are not taken for names.
_TOKEN = re.compile(rf"#[^\n]*|{_STRING}|([^\W\d]\w*)", re.DOTALL)


def names(thread: int | None = None) -> set[str]:
    """The names in the main file, and in the user's files that a thread is running, by default the current one."""
    files = {file for file, _ in frames.running_lines(thread) if user_code.is_user_file(file)}
    files.add(user_code.namespace(sys.modules.get("__main__")).get("__file__") or "")
    return set().union(*map(_names_in, files))


def has_optimizer(used: set[str]) -> bool:
    return "optim" in used or any("optimizer" in name.lower() for name in used)


def has_gradients(used: set[str]) -> bool:
    return "backward" in used or "grad" in used


@functools.lru_cache(maxsize=256)
def _names_in(file: str) -> frozenset[str]:
    # The `tokenize` module would show the file's SyntaxWarnings again, from Python 3.12.
    with signals.suppress(OSError, ValueError), open(file, encoding="utf-8", errors="replace") as source:
        return frozenset(name for _, name in _TOKEN.findall(source.read()) if name)
    return frozenset()
