"""Columns: the lists, tuples and arrays that have one entry for each row, such as texts or lengths."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np


def is_column(value: Any, rows: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and len(value) == rows
    is_plain = isinstance(value, list | tuple | range) and not hasattr(value, "_fields")
    return is_plain and len(value) == rows


def take(column: Any, rows: Sequence[int]) -> Any:
    if isinstance(rows, range):
        return column[rows.start : rows.stop]
    if isinstance(column, np.ndarray):
        return column[list(rows)]
    entries = [column[row] for row in rows]
    return tuple(entries) if isinstance(column, tuple) else entries


def has_numbers(column: Any) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "biuf"
    return len(column) > 0 and isinstance(column[0], int | float | np.number)


def lengths(value: Any, name: str, *, arrays: bool) -> Iterator[tuple[str, int]]:
    """The outermost sequences in an argument that has no tensor. Arrays of numbers count only with `arrays`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from lengths(item, f"{name}[{key!r}]", arrays=arrays)
    elif isinstance(value, np.ndarray):
        if value.ndim and (arrays or not has_numbers(value)):
            yield name, len(value)
    elif isinstance(value, list | tuple | range):
        yield name, len(value)
