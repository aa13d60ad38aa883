"""Which names the script's code uses: a clue to what kind of loop is still to come."""

from __future__ import annotations

import functools
import sys
import tokenize
import types

from leakcb.support import user_code


def names(frame: types.FrameType | None) -> set[str]:
    """Those of the main file, and of the user's files on the stack of `frame`."""
    files = {file for each in user_code.stack(frame) if user_code.is_user_file(file := each.f_code.co_filename)}
    files.add(user_code.namespace(sys.modules.get("__main__")).get("__file__") or "")
    return set().union(*map(_names_in, files))


def has_optimizer(used: set[str]) -> bool:
    return "optim" in used or any("optimizer" in name.lower() for name in used)


def has_gradients(used: set[str]) -> bool:
    return "backward" in used or "grad" in used


@functools.lru_cache(maxsize=256)
def _names_in(file: str) -> frozenset[str]:
    try:
        with open(file, "rb") as source:
            return frozenset(each.string for each in tokenize.tokenize(source.readline) if each.type == tokenize.NAME)
    except (OSError, SyntaxError, ValueError, tokenize.TokenError):
        return frozenset()
