"""Iterators that no variable refers to, such as the generator in `for x in stream():`, as roots for the walks."""

from __future__ import annotations

import weakref
from typing import Any

from leakcb.heap import search, tree
from leakcb.heap.roots import Name
from leakcb.heap.walk import Walk
from leakcb.leaks import thresholds


class Iterators:
    """Finding them takes a search of the heap, so those that hold something are remembered, weakly."""

    def __init__(self) -> None:
        self.wanted = False
        """Whether the next walk gets a search."""
        self._known: list[tuple[weakref.ref[Any] | None, list[Name]]] = []
        """Each with the names of its roots. `cycle(...)` can have no weak reference."""

    @property
    def are_followed(self) -> bool:
        return bool(self._known)

    def roots(self) -> list[tuple[Name, Any]]:
        found = [reference and reference() for reference, _ in self._known]
        if self.wanted or any(each is None for each in found):  # A new pass has a new iterator.
            found = search.iterators(search.newest_objects())
        roots = [search.iterator_roots(each) for each in found]
        references = [weakref.ref(each) if type(each).__weakrefoffset__ else None for each in found]
        self._known = [(each, [name for name, _ in own]) for each, own in zip(references, roots, strict=True)]
        self.wanted = False
        return [root for own in roots for root in own]

    def keep_useful(self, walk: Walk) -> None:
        """Forget those that hold nothing without another name."""

        def size(names: list[Name]) -> float:
            return max((tree.all_bytes(node.total) for node in map(walk.top.children.get, names) if node), default=0)

        self._known = [each for each in self._known if size(each[1]) > 2 * thresholds.WORTH_FOLLOWING]
