"""Puts back what a call of the user's function has changed."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leakcb.chunking.checks.references import References
from leakcb.model.sizes import MIB

# Kernels update statistics in small buffers unseen. A larger buffer is copied only when a call is seen to write it.
_COPIED_BUFFER_BYTES = MIB // 4
# A larger container is data, not a function's state.
_MAX_STORE_ITEMS = 10_000
_STORES = frozenset({dict, collections.OrderedDict, list})
_WRAPPERS = ("torch.distributed", "torch.nn.parallel", "torch._dynamo", "torch.jit")

_Source = tuple[Callable[[], Any], Callable[[Any], object]]


class RandomState:
    """The state of torch's, Python's and NumPy's global generators, and of the user's own."""

    def __init__(self, generators: Iterable[Any], devices: Iterable[torch.device] = ()) -> None:
        shared = (torch.default_generator, random, np.random)
        own = [each for each in generators if not isinstance(each, random.SystemRandom)]
        self._sources = [_source(generator) for generator in (*shared, *own)]
        for device in devices:
            backend: Any = getattr(torch, device.type, None)
            if device.type != "cpu" and hasattr(backend, "get_rng_state"):
                read = functools.partial(backend.get_rng_state, device)
                self._sources.append((read, functools.partial(backend.set_rng_state, device=device)))
        self._states = [read() for read, _ in self._sources]

    def restore(self) -> None:
        for (_, write), state in zip(self._sources, self._states, strict=True):
            write(state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and _are_equal(self._states, other._states)


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return torch.equal(a, b)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, dict):
        return _are_equal([*a.values()], [*b.values()])
    # NumPy's states are lists, dicts and tuples that begin with a name. Those hold arrays, which == cannot compare.
    if isinstance(a, list) or (isinstance(a, tuple) and isinstance(a[0], str)):
        return all(map(_are_equal, a, b))
    return bool(a == b)


def _source(generator: Any) -> _Source:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


class ModuleState:
    """A module's own attributes, buffers and hooks. They go back together, since a flag may stand for a hook."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parts = _parts(module)
        small = [each for each in module._buffers.values() if each is not None and _is_small(each)]
        self._values = [(each, each.detach().clone()) for each in small]
        # torch's wrappers set themselves up in their first call, and must not do so twice.
        is_wrapper = type(module).__module__.startswith(_WRAPPERS)
        values = () if is_wrapper else (vars(module), *vars(module).values())
        stores = [each for each in values if type(each) in _STORES]
        # Most are empty tables of hooks. Copying those too would set off the garbage collector.
        self._empty = [each for each in stores if not each]
        self._stores = [(each, each.copy()) for each in stores if 0 < len(each) <= _MAX_STORE_ITEMS]

    def has_grown(self) -> bool:
        """Whether the module has made its weights since, as a lazy one does. That cannot be undone."""
        return _parts(self._module) != self._parts

    def restore_buffers(self) -> None:
        for buffer, value in self._values:
            write_unseen(buffer, value)

    def restore_attributes(self) -> None:
        for store, before in self._stores:
            _refill(store, before)
        for store in filter(None, self._empty):
            store.clear()


def write_unseen(tensor: Tensor, value: Tensor) -> None:
    """Copy without counting a write, which would spoil a graph that has saved the tensor."""
    if type(tensor) in (Tensor, nn.Parameter) and tensor.numel() and not tensor.untyped_storage().nbytes():
        return  # Code that offloads weights has freed it, and a write would crash the process.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != value.shape:  # An observer sizes its buffers by the first input.
            tensor.data = value
        elif 0 not in tensor.stride():
            tensor.data.copy_(value)


def _parts(module: nn.Module) -> list[Any]:
    tensors = (*module._parameters.values(), *module._buffers.values())
    lazy = sum(nn.parameter.is_lazy(each) for each in tensors if each is not None)
    return [*module._modules.keys(), *module._parameters.keys(), lazy]


def _is_small(buffer: Tensor) -> bool:
    if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_nested:
        return False
    return buffer.nbytes <= _COPIED_BUFFER_BYTES


def _is_small_store(value: Any) -> bool:
    return type(value) in _STORES and len(value) <= _MAX_STORE_ITEMS


def _refill(store: Any, before: Any) -> None:
    if type(store) is list:
        store[:] = before
        return
    for key in store.keys() - before.keys():
        del store[key]
    store.update(before)


class FunctionVariables:
    """The variables that a function refers to. They are put back only if its result turns out to depend on them."""

    def __init__(self, references: References) -> None:
        self._entries: list[tuple[Any, Any]] = []
        for store in references.stores:
            with contextlib.suppress(ValueError, AttributeError):  # A cell may be empty, and an object have slots.
                self._note(store)
        self._namespaces = {id(namespace) for namespace, _ in references.globals}
        for namespace, names in references.globals:
            self._entries.append((namespace, {name: namespace[name] for name in names if name in namespace}))

    def _note(self, store: Any) -> None:
        if type(store) is types.CellType:
            self._entries.append((store, store.cell_contents))
        elif _is_small_store(store):
            self._entries.append((store, store.copy()))
        elif not issubclass(type(store), dict | list):
            self._note(object.__getattribute__(store, "__dict__"))

    def restore(self) -> bool:
        """Return whether any had changed."""
        changed = False
        for store, before in self._entries:
            if type(store) is types.CellType:
                changed |= store.cell_contents is not before
                store.cell_contents = before
            elif type(store) is list:
                changed |= list(map(id, store)) != list(map(id, before))
                store[:] = before
            else:
                changed |= any(store.get(key) is not value for key, value in before.items())
                if id(store) in self._namespaces:
                    store.update(before)
                else:
                    changed |= len(store) != len(before)
                    _refill(store, before)
        return changed
