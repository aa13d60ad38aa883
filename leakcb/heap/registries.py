"""Finds the containers in libraries' globals that grow, such as pyplot's figures, so that walks can include them."""

from __future__ import annotations

import atexit
import itertools
import operator
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from leakcb.heap import objects
from leakcb.heap.objects import Kind, of_class
from leakcb.heap.roots import Name
from leakcb.heap.traversal import Traversal
from leakcb.support import user_code

# Listing may pause a run for this long at a time, and only this many of the growing containers are walked.
_SECONDS, _MAX_ROOTS = 0.7, 24
# One rise may be a library setting itself up, so a container has to grow twice.
_MIN_RISES = 2
_MAX_ATTRIBUTES_DEEP = 3
_HOLD_NO_REGISTRY = (Kind.FUNCTION, Kind.ATOM, Kind.BUFFER, Kind.STOP)
# A listing may stay unfinished while the run goes on, so it must not keep the objects that it has visited.
_NOT_KEPT = (None, None)
# These grow through leakcb's own inspections, through imports, or through compilation, which has its own detector.
_SKIPPED = {"leakcb", "linecache", "sys", "re", "abc", "typing", "builtins", "importlib", "_pytest", "IPython", "sympy"}


class _Entry(NamedTuple):
    """A library's container, with the parts of its name and the function that measures it."""

    name: tuple[str, ...]
    container: Any
    length: Callable[[Any], int]


class Registries:
    """Tracks the lengths of libraries' containers. Listing takes a third of a second, and a poll milliseconds."""

    def __init__(self) -> None:
        self._unlisted: Iterator[_Entry] | None = containers()
        self._entries: list[_Entry] = []
        self._list_more()
        self._lengths = self._measure()
        self._rises: Counter[int] = Counter()
        self._atexit, self.atexit_rises = atexit._ncallbacks(), 0

    def poll(self) -> bool:
        """Return whether more were listed, or another one has now grown twice."""
        listing = self._list_more()
        before, self._lengths = self._lengths, self._measure()
        grown = list(itertools.compress(itertools.count(), map(operator.gt, self._lengths, before)))
        self._rises.update(grown)
        self.atexit_rises += atexit._ncallbacks() > self._atexit
        self._atexit = atexit._ncallbacks()
        return listing or any(self._rises[index] == _MIN_RISES for index in grown)

    def roots(self) -> list[tuple[Name, Any]]:
        most_grown = self._rises.most_common(_MAX_ROOTS)
        return as_roots(self._entries[index] for index, rises in most_grown if rises >= _MIN_RISES)

    def _list_more(self) -> bool:
        """Go on listing, which a slow machine spreads over several inspections. Return whether any work was left."""
        if self._unlisted is None:
            return False
        deadline = time.thread_time() + _SECONDS
        for entry in self._unlisted:
            self._entries.append(entry)
            if time.thread_time() > deadline:
                return True
        self._unlisted = None
        return True

    def _measure(self) -> list[int]:
        for index, entry in enumerate(self._entries):
            # If only the entry and this call refer to the container, its library has dropped it, so let it go.
            if sys.getrefcount(entry.container) <= 2:
                self._entries[index] = _Entry(entry.name, (), len)
        return [length(container) for _, container, length in self._entries]


def containers() -> Iterator[_Entry]:
    """Every container up to three attributes from a library's module."""
    traversal = Traversal()
    reader, visited = traversal.reader, traversal.visited
    # This is a stack, so the newest modules come first and torch's own last.
    pending: list[tuple[tuple[str, ...], Any]] = [
        ((name,), user_code.namespace(module).items())
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in _SKIPPED and not user_code.is_user_module(name)
    ]
    while pending:
        address, items = pending.pop()
        for name, value in list(items):
            shape = reader.shapes.get(id(type(value))) or reader.shape(value)
            kind = shape.kind
            if kind in _HOLD_NO_REGISTRY or id(value) in visited or type(name) is not str:
                continue
            if kind is Kind.CONTAINER:
                if shape.container is not tuple and not name.startswith("__"):
                    visited[id(value)] = _NOT_KEPT
                    yield _Entry((*address, name), value, shape.container.__len__)
            elif shape.cls is objects.LRU_CACHE:
                visited[id(value)] = _NOT_KEPT
                yield _Entry((*address, name), value, objects.cached_entries)
            elif kind is Kind.CLASS and len(address) == 1:
                home = of_class(value, "__dict__").get("__module__")
                if type(home) is str and home == address[0]:
                    pending.append(((*address, name), of_class(value, "__dict__").items()))
            elif kind is Kind.INSTANCE and len(address) < _MAX_ATTRIBUTES_DEEP and shape.dict_slot:
                visited[id(value)] = _NOT_KEPT
                pending.append(((*address, name), dict.items(reader.variables(value))))


def as_roots(entries: Iterable[_Entry]) -> list[tuple[Name, Any]]:
    roots = []
    for (module, *names), container, _ in entries:
        public = [part for part in module.split(".") if not part.startswith("_")] or [module]
        roots.append((Name(".".join([*public, *names]), library=True), container))
    return roots
