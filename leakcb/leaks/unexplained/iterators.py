"""Iterators that no variable refers to, such as the generator in `for x in stream():`, as roots for the walks."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from leakcb.heap import tracked, tree
from leakcb.heap.roots import Name
from leakcb.heap.walk import Walk
from leakcb.leaks import thresholds


class _KnownIterator(NamedTuple):
    """An iterator, and the names of its roots. `cycle(...)` can have no weak reference."""

    reference: weakref.ref[Any] | None
    names: list[Name]


class Iterators:
    """Finding them takes a search of the heap, so those that hold something are remembered, weakly."""

    def __init__(self) -> None:
        self._is_seeking = False
        self._followed: list[_KnownIterator] = []

    def seek(self) -> bool:
        """Have the heap searched before the next walk, unless some are followed already. Return whether it will be."""
        self._is_seeking = not self._followed
        return self._is_seeking

    def roots(self) -> list[tuple[Name, Any]]:
        iterators = [each.reference and each.reference() for each in self._followed]
        if self._is_seeking or any(each is None for each in iterators):  # A new pass has a new iterator.
            iterators = tracked.iterators()
        self._followed = []
        roots = []
        for iterator in iterators:
            own = tracked.iterator_roots(iterator)
            reference = weakref.ref(iterator) if type(iterator).__weakrefoffset__ else None
            self._followed.append(_KnownIterator(reference, [name for name, _ in own]))
            roots += own
        return roots

    def keep_useful(self, walk: Walk) -> bool:
        """Forget those that hold nothing without another name. Return whether `seek` has just found any others."""
        large = {name for name, node in walk.top.children.items() if _is_large(node)}
        self._followed = [each for each in self._followed if large.intersection(each.names)]
        has_found = self._is_seeking and bool(self._followed)
        self._is_seeking = False
        return has_found


def _is_large(node: tree.Node) -> bool:
    return tree.all_bytes(node.total) > 2 * thresholds.WORTH_FOLLOWING
