"""Finds the catalogue's entry for a path in the heap."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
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
        # What is inside the holder's elements is the holder's too.
        attributes = "".join(label for label in labels[depth:] if not label.startswith("["))
        is_last = all(label.startswith("[") for label in labels[depth + 1 :])
        owners, classes = _class_names(node.owner), _class_names(node.example) if is_last else ""
        for entry, place in _places():
            if isinstance(place, Attribute):
                fits = labels[depth].startswith(".") and _has(owners, place.owner)
                fits = fits and bool(re.fullmatch(place.name, attributes[1:]))
            elif isinstance(place, Instance):
                fits = _has(classes if place.subclasses else classes.partition("\n")[0], place.cls)
            elif isinstance(place, RootPattern):
                fits = is_last and not depth and path[0].library and bool(re.fullmatch(place.name, labels[0]))
            else:
                fits = is_last and _is_global(place, node.example)
            if fits:
                variables = Reader().variables(node.owner)
                if entry.when is None or entry.when(variables, labels[depth][1:]):
                    limit = dict.get(variables, entry.limit)
                    owner_depth = depth if isinstance(place, Attribute) else depth + 1
                    return Match(entry, owner_depth, limit if type(limit) is int and limit > 0 else None)
    return None


def _places() -> Iterator[tuple[KnownHolder, HolderPattern]]:
    return ((entry, place) for entry in ENTRIES for place in entry.places)


def _class_names(obj: object) -> str:
    """A line of `package.Class` for each library's class that the object is an instance of."""
    homes = ((of_class(cls, "__module__"), of_class(cls, "__name__")) for cls in of_class(type(obj), "__mro__"))
    return "\n".join(
        f"{module.partition('.')[0].lstrip('_')}.{name}"
        for module, name in homes
        if type(module) is str and not user_code.is_user_module(module)
    )


def _has(class_names: str, pattern: str) -> bool:
    return bool(class_names and re.search(f"^(?:{pattern})$", class_names, re.MULTILINE))


def _is_global(place: Global, obj: object) -> bool:
    first, *rest = place.name.split(".")
    value: Any = user_code.namespace(sys.modules.get(place.module)).get(first)
    for name in rest:
        value = (of_class(value, "__dict__") if is_a(value, type) else Reader().variables(value)).get(name)
    return value is not None and value is obj
