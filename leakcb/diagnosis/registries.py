"""Finds the containers in libraries' globals that grow, such as pyplot's figures, so that walks can include them."""

from __future__ import annotations

import atexit
import sys
import time
from collections.abc import Iterator
from typing import Any

from leakcb.diagnosis import objects, user_code
from leakcb.diagnosis.objects import Kind, Reader, of_class
from leakcb.diagnosis.roots import Name

Address = tuple[str, ...]
"""A module's name, then attributes. Unlike a reference, it keeps nothing alive."""

ATEXIT: Address = ("atexit",)
_SECONDS = 0.9
_MOST = 24
# They grow because of leakcb's own looks, or with imports.
_SKIPPED = ("leakcb", "linecache", "sys", "re", "abc", "typing", "builtins", "importlib", "_pytest", "IPython")


def lengths() -> dict[Address, int]:
    """The length of every container up to three attributes from a library's module."""
    reader, found = Reader(), {ATEXIT: atexit._ncallbacks()}
    seen: set[int] = set()
    deadline = time.perf_counter() + _SECONDS

    def visit(address: Address, items: Any, depth: int) -> None:
        for name, value in list(items):
            shape = reader.shapes.get(id(type(value))) or reader.shape(value)
            kind = shape.kind
            if kind in (Kind.FUNCTION, Kind.ATOM, Kind.BUFFER, Kind.STOP) or id(value) in seen or type(name) is not str:
                continue
            if kind is Kind.CONTAINER:
                if shape.container is not tuple and not name.startswith("__"):
                    seen.add(id(value))
                    found[(*address, name)] = objects.length(value, shape)
            elif shape.cls is objects.LRU_CACHE:
                seen.add(id(value))
                found[(*address, name)] = value.cache_info().currsize
            elif kind is Kind.CLASS and depth == 0:
                if of_class(value, "__dict__").get("__module__") == address[0]:
                    visit((*address, name), of_class(value, "__dict__").items(), 1)
            elif kind is Kind.INSTANCE and depth < 2 and shape.dict_slot:
                seen.add(id(value))
                visit((*address, name), dict.items(reader.variables(value)), 2)

    # Newest first: if time runs out, it is on torch's own modules.
    for name, module in reversed(list(sys.modules.items())):
        if name.partition(".")[0] not in _SKIPPED and time.perf_counter() < deadline:
            visit((name,), user_code.namespace(module).items(), 0)
    return found


def grown(before: dict[Address, int], after: dict[Address, int]) -> list[Address]:
    growth = {address: size - before[address] for address, size in after.items() if size > before.get(address, size)}
    return sorted(growth, key=growth.__getitem__, reverse=True)[:_MOST]


def as_roots(addresses: list[Address]) -> Iterator[tuple[Name, Any]]:
    reader = Reader()
    for module, *names in addresses:
        table: Any = user_code.namespace(sys.modules.get(module))
        value = None
        for name in names:
            value = table.get(name) if type(table) is not dict else dict.get(table, name)
            table = of_class(value, "__dict__") if objects.is_a(value, type) else reader.variables(value)
        public = [part for part in module.split(".") if not part.startswith("_")] or [module]
        yield Name(".".join([*public, *names]), library=True), value
