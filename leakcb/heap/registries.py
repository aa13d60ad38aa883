"""The globals of libraries as roots: the containers among them, such as pyplot's figures, with names for them."""

from __future__ import annotations

import sys
from typing import Any

from leakcb.heap import objects
from leakcb.heap.objects import ClassLayout, Kind, Reader, of_class
from leakcb.heap.roots import Name
from leakcb.support import user_code

_MAX_ATTRIBUTES_DEEP = 3
_HOLD_NO_REGISTRY = (Kind.FUNCTION, Kind.ATOM, Kind.BUFFER, Kind.STOP)
# These grow through leakcb's own inspections, through imports, or through compilation, which has its own detector.
_SKIPPED = {"leakcb", "linecache", "sys", "re", "abc", "typing", "builtins", "importlib", "_pytest", "IPython", "sympy"}


def library_modules() -> dict[str, Any]:
    users = set(user_code.loaded_modules()[1])
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if name not in users and name.partition(".")[0] not in _SKIPPED and user_code.namespace(module)
    }


def containers(modules: dict[str, Any] | None = None) -> list[tuple[Name, Any]]:
    """Every container or cache that is not empty, up to three attributes from these modules or any library's."""
    modules = library_modules() if modules is None else modules
    reader = Reader()
    seen = set(user_code.loaded_modules()[0])
    found = []
    # This is a stack, so the newest modules come first and torch's own last.
    pending: list[tuple[tuple[str, ...], Any]] = [
        ((name,), user_code.namespace(module).items()) for name, module in modules.items()
    ]
    while pending:
        address, items = pending.pop()
        for name, value in list(items):
            layout = reader.layout(value)
            if layout.kind in _HOLD_NO_REGISTRY or id(value) in seen or type(name) is not str:
                continue
            if _is_filled(value, layout) and not name.startswith("__"):
                seen.add(id(value))
                found.append((name_in_library(*address, name), value))
            elif layout.kind is Kind.CLASS and len(address) == 1:
                table = of_class(value, "__dict__")
                home = table.get("__module__")
                if type(home) is str and home == address[0]:
                    pending.append(((*address, name), table.items()))
            elif layout.kind is Kind.INSTANCE and len(address) < _MAX_ATTRIBUTES_DEEP:
                seen.add(id(value))
                pending.append(((*address, name), dict.items(reader.variables(value))))
    return found


def modules_in(files: set[str]) -> list[str]:
    """The names of the libraries' modules that have these source files."""
    files_of = {name: user_code.namespace(module).get("__file__") for name, module in library_modules().items()}
    return [name for name, file in files_of.items() if type(file) is str and file in files]


def variables_of(module: str) -> list[tuple[Name, Any]]:
    """A library module's globals, and the attributes of its own classes."""
    space = user_code.namespace(sys.modules.get(module)).copy()
    found: dict[tuple[str, ...], Any] = {(name,): value for name, value in space.items()}
    for name, value in space.items():
        if objects.is_a(value, type) and of_class(value, "__dict__").get("__module__") is space.get("__name__"):
            found |= {(name, key): each for key, each in of_class(value, "__dict__").items()}
    named = ((names, value) for names, value in found.items() if not str(names[-1]).startswith("__"))
    return [(name_in_library(module, *names), value) for names, value in named if not callable(value)]


def name_in_library(module: str, *names: str) -> Name:
    """A private module's variable is named by the nearest public package that exports it, if there is one."""
    value = user_code.namespace(sys.modules.get(module)).get(names[0])
    home = module.partition("._")[0]
    while home and user_code.namespace(sys.modules.get(home)).get(names[0]) is not value:
        home = home.rpartition(".")[0]
    return Name(".".join([home or module, *names]), library=True)


def _is_filled(value: Any, layout: ClassLayout) -> bool:
    if layout.cls is objects.LRU_CACHE:
        return objects.cached_entries(value) > 0
    return layout.container not in (None, tuple) and objects.length(value, layout) > 0
