"""Handles many objects at once, as NumPy arrays of objects and of their ids, without running any of their code."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

_BATCH = 4096
# The collector lists the referents of many objects in one call. This one, put between them, marks where each ends.
_MARK = object()
_SEPARATOR = (_MARK,)


def as_array(values: Iterable[Any], count: int = -1) -> Any:
    return np.fromiter(values, object, count)


def ids_of(found: Any) -> Any:
    """An array of objects is an array of their addresses."""
    return np.frombuffer(found.tobytes(), np.intp)


def measured(measure: Callable[[Any], int], found: Iterable[Any]) -> Any:
    return np.fromiter(map(measure, found), np.int64)


def by_class(found: Any) -> Iterator[tuple[type, Any]]:
    """Each class, with the indices of its instances."""
    classes = as_array(map(type, found), len(found))
    ids = ids_of(classes)
    order = np.argsort(ids)
    starts = np.flatnonzero(np.diff(ids[order], prepend=0))
    for indices in np.split(order, starts)[1:]:
        yield classes[indices[0]], indices


def referents(owners: Any, most: int) -> tuple[Any, Any, bool]:
    """What the owners refer to, the index of the owner of each, and whether that is all. It stops beyond `most`."""
    listed: list[Any] = []
    done = 0
    while done < len(owners) and len(listed) - done <= most:
        part = owners[done : done + _BATCH].tolist()
        batch = [_SEPARATOR] * (2 * len(part))
        batch[::2] = part
        listed += gc.get_referents(*batch)
        done += len(part)
    found = as_array(listed, len(listed))
    is_mark = ids_of(found) == id(_MARK)
    return found[~is_mark], np.cumsum(is_mark)[~is_mark], done == len(owners)


def look_up(ordered: Any, ids: Any) -> tuple[Any, Any]:
    """Where each id is in a sorted array that is not empty, and whether it is there at all."""
    at = np.minimum(np.searchsorted(ordered, ids), len(ordered) - 1)
    return at, ordered[at] == ids


def fair_part(counts: Any, allowed: int) -> int:
    """The most that any one may have, if the small ones get all that they ask for and the large share the rest."""
    if counts.sum() <= allowed:
        return allowed
    ordered = np.sort(counts)
    # If all before it get what they ask for, each one's part is an equal share of what is then left.
    parts = (allowed - (np.cumsum(ordered) - ordered)) // np.arange(len(ordered), 0, -1)
    return int(parts[np.argmax(parts < ordered)])


class IdSet:
    """Ids in two sorted arrays, so that adding a few does not copy all the others."""

    def __init__(self, ids: Iterable[int]) -> None:
        # No object has the id 0, which only keeps the arrays from being empty.
        self._most = np.sort(np.array([0, *ids], np.intp))
        self._recent = np.zeros(1, np.intp)

    def add_new(self, ids: Any) -> Any:
        """Return the indices, in order, at which an id occurs for the first time."""
        if not len(ids):
            return np.zeros(0, np.intp)
        order = np.argsort(ids)
        starts = np.flatnonzero(np.diff(ids[order], prepend=0))
        first = np.minimum.reduceat(order, starts)
        is_known = look_up(self._most, ids[first])[1] | look_up(self._recent, ids[first])[1]
        new = first[~is_known]
        # A stable sort merges two sorted runs in one pass.
        self._recent = np.sort(np.concatenate([self._recent, ids[new]]), kind="stable")
        if len(self._recent) > _BATCH:
            self._most = np.sort(np.concatenate([self._most, self._recent]), kind="stable")
            self._recent = np.zeros(1, np.intp)
        return np.sort(new)
