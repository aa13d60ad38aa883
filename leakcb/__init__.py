"""Finds memory leaks in PyTorch runs, names what holds the memory, and acts on a policy.

Only the names in `__all__` are public. Every submodule is private and may change.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leakcb.chunking import chunked_apply, chunked_backward, iter_rows, release
    from leakcb.heap.census import census
    from leakcb.heap.why_alive import why_alive
    from leakcb.integrations.callback import LeakCallback
    from leakcb.integrations.monitor import LeakMonitor
    from leakcb.integrations.peak import peak
    from leakcb.integrations.testing import assert_no_leak
    from leakcb.model.findings import Event, Finding, LeakError

__all__ = [
    "Event",
    "Finding",
    "LeakCallback",
    "LeakError",
    "LeakMonitor",
    "assert_no_leak",
    "census",
    "chunked_apply",
    "chunked_backward",
    "iter_rows",
    "peak",
    "release",
    "why_alive",
]

_HOMES = {
    "Event": "model.findings",
    "Finding": "model.findings",
    "LeakCallback": "integrations.callback",
    "LeakError": "model.findings",
    "LeakMonitor": "integrations.monitor",
    "assert_no_leak": "integrations.testing",
    "census": "heap.census",
    "chunked_apply": "chunking",
    "chunked_backward": "chunking",
    "iter_rows": "chunking",
    "peak": "integrations.peak",
    "release": "chunking",
    "why_alive": "heap.why_alive",
}


class _Package(ModuleType):
    """Importing the subpackage `leakcb.peak` would otherwise hide the public function of the same name."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package


def __getattr__(name: str) -> Any:
    # Lazy, so that `import leakcb` loads no framework.
    if name not in _HOMES:
        raise AttributeError(f"module 'leakcb' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"leakcb.{_HOMES[name]}"), name)
    return value


def load_ipython_extension(ipython: Any) -> None:
    """IPython calls this on `%load_ext leakcb`."""
    from leakcb.integrations import ipython as magics
    from leakcb.launcher.inside import cell

    magics.load(ipython, cell.watching)


def unload_ipython_extension(ipython: Any) -> None:
    from leakcb.integrations import ipython as magics

    magics.unload(ipython)


def __dir__() -> list[str]:
    return sorted(__all__)
