"""Finds the containers in libraries' globals that grow, such as pyplot's figures, so that walks can include them."""

from __future__ import annotations

import atexit
import itertools
import operator
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakcb.heap import objects
from leakcb.heap.objects import Kind, Reader, of_class
from leakcb.heap.roots import Name
from leakcb.support import user_code

_SECONDS = 0.7
_MOST = 24
# They grow because of leakcb's own looks, with imports, or with compilation, which is judged apart.
_SKIPPED = {"leakcb", "linecache", "sys", "re", "abc", "typing", "builtins", "importlib", "_pytest", "IPython", "sympy"}

# A container's name in parts, the container, and how to measure it.
_Entry = tuple[tuple[str, ...], Any, Callable[[Any], int]]


class Registries:
    """Listing them takes a third of a second; measuring them again, a few milliseconds."""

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
        return listing or any(self._rises[index] == 2 for index in grown)

    def roots(self) -> list[tuple[Name, Any]]:
        return as_roots(self._entries[index] for index, rises in self._rises.most_common(_MOST) if rises > 1)

    def _list_more(self) -> bool:
        """A slow machine needs several looks for it."""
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
        # Let go of any that its library has dropped.
        for index in [index for index, entry in enumerate(self._entries) if sys.getrefcount(entry[1]) <= 2]:
            self._entries[index] = (self._entries[index][0], (), len)
        return [length(container) for _, container, length in self._entries]


def containers() -> Iterator[_Entry]:
    """Every container up to three attributes from a library's module."""
    reader = Reader()
    seen: set[int] = set()
    # A stack, so the newest modules come first and torch's own last.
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
            if kind in (Kind.FUNCTION, Kind.ATOM, Kind.BUFFER, Kind.STOP) or id(value) in seen or type(name) is not str:
                continue
            if kind is Kind.CONTAINER:
                if shape.container is not tuple and not name.startswith("__"):
                    seen.add(id(value))
                    yield (*address, name), value, shape.container.__len__
            elif shape.cls is objects.LRU_CACHE:
                seen.add(id(value))
                yield (*address, name), value, objects.cached_entries
            elif kind is Kind.CLASS and len(address) == 1:
                home = of_class(value, "__dict__").get("__module__")
                if type(home) is str and home == address[0]:
                    pending.append(((*address, name), of_class(value, "__dict__").items()))
            elif kind is Kind.INSTANCE and len(address) < 3 and shape.dict_slot:
                seen.add(id(value))
                pending.append(((*address, name), dict.items(reader.variables(value))))


def as_roots(entries: Iterable[_Entry]) -> list[tuple[Name, Any]]:
    roots = []
    for (module, *names), container, _ in entries:
        public = [part for part in module.split(".") if not part.startswith("_")] or [module]
        roots.append((Name(".".join([*public, *names]), library=True), container))
    return roots
