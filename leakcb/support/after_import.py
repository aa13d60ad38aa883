"""Runs a function once the user has imported a module, so that leakcb never imports a framework itself.

`leakcb run` loads this before the job's first line. A library for the purpose would import many modules ahead of the
job, such as `random` and `csv`, and those would then hide the job's own modules of the same names.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], object]


class _Finder:
    """Finds nothing itself. It wraps the loader that the other finders give for a module that has hooks."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.hooks or name in self._finding:
            return None
        # The loop below asks this finder too, and so may another finder that wraps loaders.
        self._finding.add(name)
        try:
            specs = (each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
        if execute := getattr(loader, "exec_module", None):

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for hook in self.hooks.pop(module.__name__, ()):
                    hook(module)

            loader.exec_module = exec_module
        return spec


_finder = _Finder()


def after_import(name: str, hook: Hook) -> None:
    """Call `hook` with the module: now, if it is imported already."""
    if name in sys.modules:
        hook(sys.modules[name])
        return
    _finder.hooks.setdefault(name, []).append(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
