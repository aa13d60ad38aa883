"""What a function can reach before it has run: through its closure, its globals, attributes and containers."""

from __future__ import annotations

import functools
import gc
import itertools
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leakcb.support import torch_private, user_code

# These bounds keep a search near a millisecond. The nearest objects come first.
_MAX_OBJECTS, _MAX_ITEMS = 1000, 64
# Small integers choose dimensions and branches. Larger ones count steps, and would make each call look new.
_LARGEST_SETTING = 8
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_SETTINGS = frozenset({bool, str, type(None), torch.dtype, torch.device})

_Visit = Callable[["References", Any], Iterable[Any]]


class References:
    """What `roots` refer to. Not all of it need be used, and what is looked up at run time may be missing."""

    def __init__(self, *roots: Any) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor | np.ndarray[Any, Any]] = []
        #: The arrays that a function names itself, and so presumably reads.
        self.named_arrays: list[np.ndarray[Any, Any]] = []
        self.generators: list[Any] = []
        #: The cells, dicts, lists and objects in which a function could keep state from one call to the next.
        self.stores: list[Any] = []
        #: The namespaces of functions, each with the globals that the function names.
        self.globals: list[tuple[dict[str, Any], tuple[str, ...]]] = []
        self.has_iterator = False
        #: Whether any of it runs through torch.compile, which would trace a hook or a mode into the user's graphs.
        self.compiled = False
        #: The code and the settings that were met. Calls that share these run the same computation.
        self.outline: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        queue: list[Any] = []
        self._add(roots, queue)
        for item in itertools.islice(queue, _MAX_OBJECTS):
            self._add(_visit_for(type(item))(self, item), queue)  # type: ignore[arg-type]
        self._seen.clear()

    def _add(self, items: Iterable[Any], queue: list[Any]) -> None:
        outline, seen = self.outline, self._seen
        for item in items:
            kind = type(item)
            if kind in _SETTINGS:
                outline.append(item)
            elif kind is int:
                outline.append(2 * min(item, _LARGEST_SETTING))  # Python gives -1 and -2 one hash.
            elif kind is float:
                outline.append(item == 0)
            elif id(item) not in seen:
                seen[id(item)] = item
                queue.append(item)

    def _visit_tensor(self, tensor: Any) -> Iterable[Any]:
        self.tensors.append(tensor)
        return ()

    def _visit_generator(self, generator: Any) -> Iterable[Any]:
        self.generators.append(generator)
        return ()

    def _visit_iterator(self, _: Any) -> Iterable[Any]:
        self.has_iterator = True
        return ()

    def _visit_native(self, function: Any) -> Iterable[Any]:
        self.outline.append(getattr(function, "__name__", None) or id(function))
        return ()

    def _visit_method(self, method: types.MethodType) -> Iterable[Any]:
        return method.__func__, method.__self__

    def _visit_partial(self, partial: functools.partial[Any]) -> Iterable[Any]:
        return partial.func, *partial.args, *partial.keywords.values()

    def _visit_namespace(self, owner: Any) -> Iterable[Any]:
        names = vars(owner) if issubclass(type(owner), type) else user_code.namespace(owner)
        self.outline.append(id(owner))
        home = names.get("__file__")
        if home and not user_code.is_user_file(str(home)):
            return ()
        return [names[name] for name in self._names if name in names]

    def _visit_dict(self, mapping: dict[Any, Any]) -> Iterable[Any]:
        self.stores.append(mapping)
        return list(itertools.islice(dict.values(mapping), _MAX_ITEMS))

    def _visit_list(self, items: list[Any]) -> Iterable[Any]:
        self.stores.append(items)
        # A list of floats is a log, whose length is no setting.
        return [item for item in items[:_MAX_ITEMS] if type(item) is not float]

    def _visit_tuple(self, items: tuple[Any, ...]) -> Iterable[Any]:
        return items[:_MAX_ITEMS]

    def _visit_object(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        self.outline.append(id(kind))
        if not kind.__dictoffset__ and not hasattr(kind, "__slots__"):
            return ()
        self.stores.append(item)
        # The collector lists an object's attributes without running any of its code.
        return getattr(kind, "__call__", None), *gc.get_referents(item)[:_MAX_ITEMS]  # noqa: B004

    def _visit_module(self, root: nn.Module) -> Iterable[Any]:
        found: list[Any] = []
        kinds: dict[type, None] = {}
        modules = [root]
        for module in modules:
            attributes = vars(module)
            self.outline += (id(type(module)), attributes.get("training"))
            self.compiled |= torch_private.is_compiled(attributes)
            found += [attributes[name] for name in attributes.keys() - _MODULE_INTERNALS]
            found += attributes["_forward_hooks"].values()
            if not type(module).__module__.startswith("torch.nn."):
                kinds[type(module)] = None
            for child in module._modules.values():
                if child is not None and id(child) not in self._seen:
                    self._seen[id(child)] = child
                    modules.append(child)
        self.modules += modules
        # A loss module may be made anew for each step, whereas a new model has weights of its own.
        if len(modules) > 1 or len(root._parameters):
            self.outline.append(id(root))
        # Sizes and shapes are the bulk of the attributes, and hold nothing.
        found = [each for each in found if type(each) is not tuple or (each and type(each[0]) is not int)]
        return found + [vars(kind).get("forward") for kind in kinds]

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        code, cells = function.__code__, function.__closure__ or ()
        self.outline += (code, id(code))
        self.compiled |= torch_private.is_compiled(vars(function))
        self.stores += cells
        found = gc.get_referents(*cells)
        if user_code.is_user_file(code.co_filename):
            names = tuple(_names_in(code))
            self._names.update(names)
            self.globals.append((function.__globals__, names))
            found += function.__defaults__ or ()
            found += (function.__kwdefaults__ or {}).values()
            found += [function.__globals__[name] for name in names if name in function.__globals__]
            self.named_arrays += [each for each in found if issubclass(type(each), np.ndarray)]
        return found


@functools.lru_cache(maxsize=1024)
def _visit_for(kind: type) -> _Visit:
    # Types are compared directly, since `isinstance` would wake lazy proxies.
    visits: list[tuple[Any, _Visit]] = [
        ((Tensor, np.ndarray), References._visit_tensor),
        (_GENERATORS, References._visit_generator),
        (nn.Module, References._visit_module),
        (types.FunctionType, References._visit_function),
        ((types.BuiltinFunctionType, types.MethodDescriptorType, torch.jit.ScriptFunction), References._visit_native),
        (types.MethodType, References._visit_method),
        (functools.partial, References._visit_partial),
        ((types.ModuleType, type), References._visit_namespace),
        (dict, References._visit_dict),
    ]
    for kinds, visit in visits:
        if issubclass(kind, kinds):
            return visit
    if kind in (list, tuple):
        return References._visit_list if kind is list else References._visit_tuple
    is_iterator = issubclass(kind, Iterator) and not kind.__dictoffset__
    return References._visit_iterator if is_iterator else References._visit_object


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
