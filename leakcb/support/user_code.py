"""Tells the user's code from libraries'."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

# These are libraries even when they are installed from a checkout.
_FRAMEWORKS = frozenset(
    {
        *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "transformers", "accelerate"),
        *("hydra", "IPython", "ipykernel", "pytest", "_pytest", "pluggy", "xdist", "execnet", "debugpy", "coverage"),
    }
)
_PLUMBING = _FRAMEWORKS - {"transformers"} | {"numpy"}
_OWN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_INLINE = ("<ipython-input", "<string>", "<stdin>", "<python-input", "<cell")
# Inductor writes each compiled graph to a file that is named by its hash, in a cache folder that may be anywhere.
_COMPILED_GRAPH = re.compile(r"([a-z2-7]{2})[/\\]c\1[a-z2-7]{49}\.py$")
_adopted: set[str] = set()


@functools.lru_cache(maxsize=16384)
def is_user_file(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(_INLINE)
    if file.startswith(_OWN):
        return file == f"{_OWN}demo.py"
    if _COMPILED_GRAPH.search(file):
        return False
    return file.startswith(tuple(_adopted)) or not is_installed(file)


def is_installed(file: str) -> bool:
    """Also true for a package that has been adopted."""
    if "site-packages" in file or "dist-packages" in file or file.startswith((_STDLIB, _SCRIPTS)):
        return not file.startswith(_OWN)
    homes = (_module_file(sys.modules.get(name)) for name in _FRAMEWORKS)
    return any(home.endswith("__init__.py") and file.startswith(home[: -len("__init__.py")]) for home in homes)


def is_editable(file: str) -> bool:
    """Whether it is the user's and no installed package's, so that advice may ask for a change to it."""
    return is_user_file(file) and not is_installed(file)


@functools.lru_cache(maxsize=1024)
def is_plumbing(file: str) -> bool:
    """Whether it is Python's own, leakcb's or a framework's. Their lines only do what their callers ask for."""
    parts = Path(file).parts
    if file.startswith((_OWN, "<")) or not _PLUMBING.isdisjoint(parts):
        return True
    return file.startswith(_STDLIB) and "site-packages" not in parts


def is_own_file(file: str) -> bool:
    return file.startswith(_OWN) and not is_user_file(file)


def adopt(module_name: object) -> None:
    """Count an installed package as the user's: it defines their model, or runs their loop."""
    top = str(module_name).partition(".")[0]
    file = _module_file(sys.modules.get(top))
    if not file or top in _FRAMEWORKS or top in sys.stdlib_module_names or file.startswith((_OWN, _SCRIPTS)):
        return
    if not is_user_file(file):
        _adopted.add(file.removesuffix("__init__.py"))
        is_user_file.cache_clear()


def namespace(module: object) -> dict[str, Any]:
    """A module's globals. `vars()` would wake a lazy module."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    found: dict[str, Any] = vars(types.ModuleType)["__dict__"].__get__(module)
    return found


def loaded_modules() -> tuple[frozenset[int], list[str]]:
    """The ids of all modules' namespaces, and the names of the user's modules."""
    modules = sys.modules.copy()
    return _survey(tuple(modules), tuple(map(id, modules.values())), len(_adopted))


@functools.lru_cache(maxsize=1)
def _survey(names: tuple[str, ...], _identities: tuple[int, ...], _adoptions: int) -> tuple[frozenset[int], list[str]]:
    # Going through thousands of modules is half the cost of an inspection, and they rarely change.
    spaces = {name: space for name in names if (space := namespace(sys.modules.get(name)))}
    files = {name: space.get("__file__") for name, space in spaces.items()}
    users = [name for name, file in files.items() if (is_user_file(file) if type(file) is str else name == "__main__")]
    return frozenset(map(id, spaces.values())), users


def is_user_module(name: object) -> bool:
    """Also true for code that is no module's, such as a notebook's or one run by `exec`."""
    if type(name) is not str or name == "builtins":
        return False
    if file := _module_file(sys.modules.get(name)):
        return is_user_file(file)
    top = name.partition(".")[0]
    return name == "__main__" or not (top in sys.modules or top in sys.stdlib_module_names or top.startswith("pybind"))


def _module_file(module: object) -> str:
    file = namespace(module).get("__file__")
    return file if type(file) is str else ""
