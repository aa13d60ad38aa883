"""Finds the catalogue's entry for a path in the heap."""

from __future__ import annotations

import re
import sys
from typing import Any, NamedTuple

from leakcb.heap.objects import Reader, is_a, of_class
from leakcb.heap.tree import Node, Path
from leakcb.leaks.catalogue import ENTRIES
from leakcb.leaks.catalogue.entry import Attribute, Global, HolderPattern, Instance, KnownHolder, RootPattern
from leakcb.support import user_code


class Match(NamedTuple):
    """An entry, as it applies to one path."""

    entry: KnownHolder
    owner_depth: int
    """How many of the path's labels lead to the library's object."""
    limit: int | None


def find(path: Path, nodes: list[Node]) -> Match | None:
    """The outermost match, which knows best what the holder is for: an executor's queue before any queue."""
    labels = [path[0].text, *path[1:]]
    for depth, node in enumerate(nodes):
        site = _Site(node, labels[depth:], is_library_root=depth == 0 and path[0].library)
        for entry in ENTRIES:
            pattern = next(filter(site.fits, entry.places), None)
            if pattern is None:
                continue
            variables = Reader().variables(node.owner)
            if entry.when and not entry.when(variables, labels[depth][1:]):
                continue
            limit = dict.get(variables, entry.limit)
            owner_depth = depth if isinstance(pattern, Attribute) else depth + 1
            return Match(entry, owner_depth, limit if type(limit) is int and limit > 0 else None)
    return None


class _Site:
    """One object on a path. `labels` are its own and those that follow."""

    def __init__(self, node: Node, labels: list[str], *, is_library_root: bool) -> None:
        self._node = node
        self._label = labels[0]
        self._is_library_root = is_library_root
        # What is inside the holder's elements is the holder's too, so indices and keys do not count.
        self._attributes = "".join(label for label in labels if not label.startswith("["))
        self._is_holder = all(label.startswith("[") for label in labels[1:])
        self._owner_classes = _class_names(node.owner)
        self._classes = _class_names(node.example)

    def fits(self, pattern: HolderPattern) -> bool:
        if isinstance(pattern, Attribute):
            is_owners = self._label.startswith(".") and _has(self._owner_classes, pattern.owner)
            return is_owners and bool(re.fullmatch(pattern.name, self._attributes[1:]))
        if not self._is_holder:
            return False
        if isinstance(pattern, Instance):
            return _has(self._classes if pattern.subclasses else self._classes[:1], pattern.cls)
        if isinstance(pattern, RootPattern):
            return self._is_library_root and bool(re.fullmatch(pattern.name, self._label))
        return _is_global(pattern, self._node.example)


def _class_names(obj: object) -> list[str]:
    """`package.Class` for each library's class that the object is an instance of."""
    names = []
    for cls in of_class(type(obj), "__mro__"):
        module = of_class(cls, "__module__")
        if type(module) is str and not user_code.is_user_module(module):
            package = module.partition(".")[0].lstrip("_")
            names.append(f"{package}.{of_class(cls, '__name__')}")
    return names


def _has(class_names: list[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, name) for name in class_names)


def _is_global(place: Global, obj: object) -> bool:
    first, *rest = place.name.split(".")
    value: Any = user_code.namespace(sys.modules.get(place.module)).get(first)
    for name in rest:
        value = (of_class(value, "__dict__") if is_a(value, type) else Reader().variables(value)).get(name)
    return value is not None and value is obj
