"""A list that is as long as the batch may have an entry for each row, or may have that length by chance."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from leakcb.chunking.checks.refusal import Misfit, Refusal
from leakcb.chunking.checks.trials import Trials

T = TypeVar("T")

_MAX_CHOICES, _TRIED_ROWS = 8, 8


def choose_columns(trials: Trials, chunk_rows: int, compare: Callable[[Sequence[str]], T | None]) -> T | None:
    """The first result of `compare`, which checks the function with some columns split, and with as many as can be.

    None if the function fails with any of them.
    """
    batch, paths = trials.batch, list(trials.batch.columns)
    if not paths or batch.is_loaded:
        return compare(paths)
    counts = range(len(paths), -1 if batch.tensors else 0, -1)
    choices = itertools.chain.from_iterable(itertools.combinations(paths, count) for count in counts)
    objection: ValueError | None = None
    for choice in itertools.islice(choices, _MAX_CHOICES):
        try:
            result = compare(choice)
        except (Refusal, Misfit) as error:
            objection = objection or error
            continue
        if result is not None:
            rows = range(min(chunk_rows, batch.rows - 1, _TRIED_ROWS))
            for path in choice if batch.tensors else ():
                _refuse_ambiguity(trials, rows, path, [each for each in choice if each != path], compare)
            return result
    if objection:
        raise objection
    return None


def _refuse_ambiguity(
    trials: Trials, rows: range, path: str, others: list[str], compare: Callable[[Sequence[str]], object]
) -> None:
    """Refuse a column that is read to its end, as a table is, but has no effect on the sample either way."""
    batch, column = trials.batch, trials.batch.columns[path]
    if all(entry is column[0] or (type(entry) is str and entry == column[0]) for entry in column):
        return
    batch.split = set(others)
    if trials.failure(rows):
        return
    trials.whole = {path: [*column[: len(rows)], *[_Untouchable()] * (batch.rows - len(rows))]}
    is_read_to_its_end = isinstance(trials.failure(rows), _Touched)
    trials.whole = {}
    try:
        if not is_read_to_its_end or compare(others) is None:
            return
    except (Refusal, Misfit):
        return
    raise Refusal(
        f"inputs{path} is as long as the batch, and a sample does not show whether it has one entry a row. "
        "If it has, pass it as a tensor; if every chunk needs all of it, pass it in kwargs."
    )


class _Touched(Exception):
    pass


class _Untouchable:
    """Stands for an entry that a function must not use."""

    def _touch(self, *_: object) -> Any:
        raise _Touched

    __eq__ = __hash__ = __lt__ = __gt__ = __radd__ = __float__ = _touch
