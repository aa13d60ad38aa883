"""What a function can reach before it has run: through its closure, its globals, attributes and containers."""

from __future__ import annotations

import functools
import gc
import itertools
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leakcb.support import torch_private, user_code

# These bounds keep a search near a millisecond. The nearest objects come first.
_MAX_OBJECTS = 1000
_MAX_ITEMS = 64
# Small integers choose dimensions and branches. Larger ones count steps, and would make each call look new.
_LARGEST_SETTING = 8
_SETTINGS = frozenset({bool, str, type(None), torch.dtype, torch.device})
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_NATIVE_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, torch.jit.ScriptFunction)


class References:
    """What `roots` refer to. Not all of it need be used, and what is looked up at run time may be missing."""

    def __init__(self, *roots: Any) -> None:
        self.modules: list[nn.Module] = []
        #: Tensors and NumPy arrays.
        self.tensors: list[Any] = []
        #: The arrays that a function names itself, and so presumably reads.
        self.named_arrays: list[Any] = []
        self.generators: list[Any] = []
        #: The cells, dicts, lists and objects in which a function could keep state from one call to the next.
        self.stores: list[Any] = []
        #: The namespaces of functions, each with the names that the function uses.
        self.globals: list[tuple[dict[str, Any], list[str]]] = []
        self.has_iterator = False
        #: Whether any of it runs through torch.compile, which would trace a hook or a mode into the user's graphs.
        self.compiled = False
        #: The code and the settings that were met. Calls that share these run the same computation.
        self.signature: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        queue = self._unseen(roots)
        for item in itertools.islice(queue, _MAX_OBJECTS):
            queue += self._unseen(self._visit(item))
        self._seen.clear()

    def _unseen(self, items: Iterable[Any]) -> list[Any]:
        """The objects that are still to visit. Plain values go straight into the signature."""
        unseen = []
        for item in items:
            kind = type(item)
            if kind in _SETTINGS:
                self.signature.append(item)
            elif kind is int:
                self.signature.append(2 * min(item, _LARGEST_SETTING))  # Python gives -1 and -2 one hash.
            elif kind is float:
                self.signature.append(item == 0)
            elif id(item) not in self._seen:
                self._seen[id(item)] = item
                unseen.append(item)
        return unseen

    def _visit(self, item: Any) -> Iterable[Any]:
        """Note an object, and return those that it refers to."""
        # Types are compared directly, since `isinstance` would wake lazy proxies.
        kind: Any = type(item)
        if kind is tuple:
            return list(item[:_MAX_ITEMS])
        if kind is list:
            self.stores.append(item)
            # A list of floats is a log, whose length is no setting.
            return [each for each in item[:_MAX_ITEMS] if type(each) is not float]
        if kind is types.FunctionType:
            return self._visit_function(item)
        if kind is types.MethodType:
            return item.__func__, item.__self__
        if issubclass(kind, nn.Module):
            return self._visit_module(item)
        if issubclass(kind, dict):
            self.stores.append(item)
            return list(itertools.islice(dict.values(item), _MAX_ITEMS))
        if issubclass(kind, functools.partial):
            return item.func, *item.args, *item.keywords.values()
        if issubclass(kind, (types.ModuleType, type)):
            return self._visit_namespace(item)
        if issubclass(kind, (Tensor, np.ndarray)):
            self.tensors.append(item)
        elif issubclass(kind, _GENERATORS):
            self.generators.append(item)
        elif issubclass(kind, _NATIVE_FUNCTIONS):
            self.signature.append(getattr(item, "__name__", None) or id(item))
        elif not kind.__dictoffset__ and issubclass(kind, Iterator):
            self.has_iterator = True
        else:
            return self._visit_object(item)
        return ()

    def _visit_namespace(self, owner: Any) -> Iterable[Any]:
        names = vars(owner) if issubclass(type(owner), type) else user_code.namespace(owner)
        self.signature.append(id(owner))
        file = names.get("__file__")
        if file and not user_code.is_user_file(str(file)):
            return ()
        return [names[name] for name in self._names if name in names]

    def _visit_object(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        self.signature.append(id(kind))
        if not kind.__dictoffset__ and not hasattr(kind, "__slots__"):
            return ()
        self.stores.append(item)
        # The collector lists an object's attributes without running any of its code.
        return getattr(kind, "__call__", None), *gc.get_referents(item)[:_MAX_ITEMS]  # noqa: B004

    def _visit_module(self, root: nn.Module) -> Iterable[Any]:
        found: list[Any] = []
        modules = [root]
        for module in modules:
            attributes = vars(module)
            self.signature += (id(type(module)), attributes.get("training"))
            self.compiled |= torch_private.is_compiled(attributes)
            found += [attributes[name] for name in attributes.keys() - _MODULE_INTERNALS]
            found += attributes["_forward_hooks"].values()
            modules += self._unseen(module._modules.values())
        self.modules += modules
        # A loss module may be made anew for each step, whereas a new model has weights of its own.
        if len(modules) > 1 or len(root._parameters):
            self.signature.append(id(root))
        # Sizes and shapes are the bulk of the attributes, and hold nothing.
        found = [each for each in found if type(each) is not tuple or (each and type(each[0]) is not int)]
        kinds = dict.fromkeys(map(type, modules))
        return found + [vars(kind).get("forward") for kind in kinds if not kind.__module__.startswith("torch.nn.")]

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        code = function.__code__
        cells = function.__closure__ or ()
        self.signature += (code, id(code))
        self.compiled |= torch_private.is_compiled(vars(function))
        self.stores += cells
        found = gc.get_referents(*cells)
        if user_code.is_user_file(code.co_filename):
            names = list(_names_in(code))
            self._names.update(names)
            self.globals.append((function.__globals__, names))
            found += function.__defaults__ or ()
            found += (function.__kwdefaults__ or {}).values()
            found += [function.__globals__[name] for name in names if name in function.__globals__]
            self.named_arrays += [each for each in found if issubclass(type(each), np.ndarray)]
        return found


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
