"""Decides which lists to split. One as long as the batch may have an entry a row, or have that length by chance."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from leakcb.chunking.checks.refusal import OutputMismatch, Refusal
from leakcb.chunking.checks.trials import Trials

T = TypeVar("T")

_MAX_CHOICES = 8
_TRIED_ROWS = 8


def choose_columns(trials: Trials, chunk_rows: int, compare: Callable[[Sequence[str]], T | None]) -> T | None:
    """The first result of `compare`, which checks the function with some columns split, and with as many as can be.

    None if the function fails with any of them.
    """
    batch = trials.batch
    paths = list(batch.columns)
    if not paths or batch.is_loaded:
        return compare(paths)
    fewest = 0 if batch.tensors else 1
    counts = reversed(range(fewest, len(paths) + 1))
    choices = (choice for count in counts for choice in itertools.combinations(paths, count))
    rows = range(min(chunk_rows, batch.rows - 1, _TRIED_ROWS))
    first_error: ValueError | None = None
    for choice in itertools.islice(choices, _MAX_CHOICES):
        try:
            result = compare(choice)
        except (Refusal, OutputMismatch) as error:
            first_error = first_error or error
            continue
        if result is None:
            continue
        for path in choice:
            others = [each for each in choice if each != path]
            if batch.tensors and _is_read_to_its_end(trials, rows, path, others) and _passes(compare, others):
                raise Refusal(
                    f"inputs{path} is as long as the batch, and a sample does not show whether it has one entry a row. "
                    "If it has, pass it as a tensor; if every chunk needs all of it, pass it in kwargs."
                )
        return result
    if first_error:
        raise first_error
    return None


def _is_read_to_its_end(trials: Trials, rows: range, path: str, others: list[str]) -> bool:
    """Whether the function, given the whole column, reads entries beyond its rows, as it would in a lookup table."""
    column = trials.batch.columns[path]
    if all(entry is column[0] or (type(entry) is str and entry == column[0]) for entry in column):
        return False
    trials.batch.split = others
    if trials.failure(rows):
        return False
    trials.stand_ins = {path: list(column[: len(rows)]) + [_UnreadableEntry()] * (len(column) - len(rows))}
    failure = trials.failure(rows)
    trials.stand_ins = {}
    return isinstance(failure, _EntryWasRead)


def _passes(compare: Callable[[Sequence[str]], object], split: list[str]) -> bool:
    try:
        return compare(split) is not None
    except (Refusal, OutputMismatch):
        return False


class _EntryWasRead(Exception):
    pass


class _UnreadableEntry:
    def _raise(self, *_: object) -> Any:
        raise _EntryWasRead

    __eq__ = __hash__ = __lt__ = __gt__ = __radd__ = __float__ = _raise
