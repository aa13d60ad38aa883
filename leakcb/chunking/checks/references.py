"""What a function can reach before it has run: through its closure, its globals, attributes and containers."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leakcb.support import torch_private, user_code

# These bounds keep a search near a millisecond. The nearest objects come first.
_MAX_OBJECTS, _MAX_ITEMS = 1000, 64
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class References:
    """What `roots` refer to. Not all of it need be used, and what is looked up at run time may be missing."""

    def __init__(self, *roots: Any) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor | np.ndarray[Any, Any]] = []
        self.generators: list[torch.Generator] = []
        #: Whether any of it runs through torch.compile, which would trace a hook or a mode into the user's graphs.
        self.compiled = False
        self.has_script_function = False
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        queue = collections.deque(roots)
        for _ in range(_MAX_OBJECTS):
            if not queue:
                break
            if id(item := queue.popleft()) not in self._seen:
                self._seen[id(item)] = item
                queue.extend(each for each in self._visit(item) if type(each) not in _PLAIN)
        self._seen.clear()

    def _visit(self, item: Any) -> Iterable[Any]:
        # Types are compared directly, since `isinstance` would wake lazy proxies.
        kind = type(item)
        if issubclass(kind, Tensor | np.ndarray):
            self.tensors.append(item)
        elif issubclass(kind, torch.Generator):
            self.generators.append(item)
        elif issubclass(kind, nn.Module):
            return self._visit_module(item)
        elif kind is types.FunctionType:
            return self._visit_function(item)
        elif kind is torch.jit.ScriptFunction:
            self.has_script_function = True
        elif kind is types.MethodType:
            return item.__func__, item.__self__
        elif issubclass(kind, functools.partial):
            return item.func, *item.args, *item.keywords.values()
        elif issubclass(kind, types.ModuleType | type):
            names = vars(item) if issubclass(kind, type) else user_code.namespace(item)
            home = names.get("__file__")
            return map(names.get, self._names) if not home or user_code.is_user_file(str(home)) else ()
        elif issubclass(kind, dict):
            return list(itertools.islice(dict.values(item), _MAX_ITEMS))
        elif kind in (list, tuple):
            return item[:_MAX_ITEMS]  # type: ignore[no-any-return]
        elif kind.__dictoffset__ or hasattr(kind, "__slots__"):
            # The collector lists an object's attributes without running any of its code.
            return getattr(kind, "__call__", None), *gc.get_referents(item)[:_MAX_ITEMS]  # noqa: B004
        return ()

    def _visit_module(self, root: nn.Module) -> Iterator[Any]:
        kinds = set()
        for module in root.modules():
            if module is root or id(module) not in self._seen:
                self._seen[id(module)] = module
                self.modules.append(module)
                attributes = vars(module)
                self.compiled |= torch_private.is_compiled(attributes)
                if not type(module).__module__.startswith("torch.nn.") or "forward" in attributes:
                    kinds.add(type(module))
                    yield from (attributes[name] for name in attributes.keys() - _MODULE_INTERNALS)
        yield from (vars(kind).get("forward") for kind in kinds)

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        if torch_private.is_compiled(vars(function)):
            self.compiled = True
        yield from gc.get_referents(*function.__closure__ or ())
        if user_code.is_user_file(function.__code__.co_filename):
            names = list(_names_in(function.__code__))
            self._names.update(names)
            yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            yield from map(function.__globals__.get, names)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
