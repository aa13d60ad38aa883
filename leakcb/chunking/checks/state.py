"""Saves what a call of the user's function may change, and puts it back."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import random
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leakcb.chunking.checks.references import References
from leakcb.chunking.nesting import LAZY_TENSORS, is_dense
from leakcb.model.sizes import MIB

# Kernels update statistics in small buffers unseen. A larger buffer is copied only when a call is seen to write it.
_COPIED_BUFFER_BYTES = MIB // 4
# A larger container is data, not a function's state.
_MAX_ITEMS = 10_000
_CONTAINERS = frozenset({dict, collections.OrderedDict, list})
# torch's wrappers set themselves up in their first call, and must not be made to do so twice.
_WRAPPERS = ("torch.distributed", "torch.nn.parallel", "torch._dynamo", "torch.jit")


class RandomState:
    """The state of torch's, Python's and NumPy's global generators, and of the user's own."""

    def __init__(self, generators: Iterable[Any], devices: Iterable[torch.device] = ()) -> None:
        self._saved: list[tuple[Any, Callable[[Any], object]]] = []
        generator: Any
        for generator in (torch.default_generator, random, np.random, *generators):
            if isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                self._saved.append((bits.state, functools.partial(setattr, bits, "state")))
            elif hasattr(generator, "get_state"):
                self._saved.append((generator.get_state(), generator.set_state))
            elif not isinstance(generator, random.SystemRandom):
                self._saved.append((generator.getstate(), generator.setstate))
        for device in devices:
            backend: Any = getattr(torch, device.type, None)
            if device.type != "cpu" and hasattr(backend, "get_rng_state"):
                write = functools.partial(backend.set_rng_state, device=device)
                self._saved.append((backend.get_rng_state(device), write))

    def restore(self) -> None:
        for state, write in self._saved:
            write(state)

    def comparable(self) -> Hashable:
        return _frozen([state for state, _ in self._saved])


def _frozen(state: object) -> Hashable:
    """A generator's state without its tensors and arrays, which `==` cannot compare."""
    if isinstance(state, Tensor):
        state = state.numpy()
    if isinstance(state, np.ndarray):
        return state.tobytes()
    if isinstance(state, dict):
        state = list(state.values())
    # NumPy's tuples begin with a name. Python's hold only numbers.
    if isinstance(state, list) or (isinstance(state, tuple) and isinstance(state[0], str)):
        return tuple(map(_frozen, state))
    return state


class _SavedContainers:
    """The entries of the small dicts and lists among `candidates`."""

    def __init__(self, candidates: Iterable[Any]) -> None:
        containers = [each for each in candidates if type(each) in _CONTAINERS]
        # Most are a module's empty tables of hooks. Copying those too would set off the garbage collector.
        self._empty = [each for each in containers if not each]
        self._copies = [(each, each.copy()) for each in containers if 0 < len(each) <= _MAX_ITEMS]

    def containers(self) -> list[Any]:
        return self._empty + [container for container, _ in self._copies]

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, before in self._copies:
            if type(container) is list:
                container[:] = before
                continue
            # A dict is never emptied on the way, since another thread may be reading it.
            for key in container.keys() - before.keys():
                del container[key]
            container.update(before)


class SavedModules:
    """Some modules' buffers, attributes and hooks. The last two go back together, as a flag may stand for a hook."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._parts = self._list_parts()
        self._buffers: list[tuple[Tensor, Tensor]] = []
        attributes: list[Any] = []
        for module in self._modules:
            self._buffers += [(each, each.detach().clone()) for each in module._buffers.values() if _is_small(each)]  # type: ignore[union-attr, misc]
            if not type(module).__module__.startswith(_WRAPPERS):
                attributes += [vars(module), *vars(module).values()]
        self.attributes = _SavedContainers(attributes)

    def have_grown(self) -> bool:
        """Whether a module has made its weights since, as a lazy one does. That cannot be undone."""
        return self._list_parts() != self._parts

    def restore_buffers(self) -> None:
        for buffer, value in self._buffers:
            write_uncounted(buffer, value)

    def _list_parts(self) -> list[Any]:
        parts: list[Any] = []
        for module in self._modules:
            kinds = map(type, [*module._parameters.values(), *module._buffers.values()])
            lazy = [kind for kind in kinds if kind in LAZY_TENSORS]
            parts += [*module._modules.keys(), *module._parameters.keys(), *lazy]
        return parts


class SavedVariables:
    """The variables that a function refers to: cells, globals, attributes and the entries of containers."""

    def __init__(self, references: References) -> None:
        self._cells = []
        containers = []
        for store in references.stores:
            with contextlib.suppress(ValueError, AttributeError):  # A cell may be empty, and an object have slots.
                if type(store) is types.CellType:
                    self._cells.append((store, store.cell_contents))
                elif issubclass(type(store), dict | list):
                    containers.append(store)
                else:
                    containers.append(object.__getattribute__(store, "__dict__"))
        self._containers = _SavedContainers(containers)
        self._globals = [
            (namespace, {name: namespace[name] for name in names if name in namespace})
            for namespace, names in references.globals
        ]
        self._identities = self._list_identities()

    def have_changed(self) -> bool:
        return self._list_identities() != self._identities

    def restore(self) -> None:
        self._containers.restore()
        for cell, value in self._cells:
            cell.cell_contents = value
        for namespace, named in self._globals:
            namespace.update(named)

    def _list_identities(self) -> list[int]:
        values = gc.get_referents(*self._containers.containers(), *(cell for cell, _ in self._cells))
        values += [namespace.get(name) for namespace, named in self._globals for name in named]
        return list(map(id, values))


def write_uncounted(tensor: Tensor, value: Tensor) -> None:
    """Copy without counting a write, which would spoil a graph that has saved the tensor."""
    if type(tensor) in (Tensor, nn.Parameter) and tensor.numel() and not tensor.untyped_storage().nbytes():
        return  # Code that offloads weights has freed it, and a write would crash the process.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != value.shape:  # A quantization observer sizes its buffers by the first input.
            tensor.data = value
        elif 0 not in tensor.stride():
            tensor.data.copy_(value)


def _is_small(buffer: Tensor | None) -> bool:
    return type(buffer) is Tensor and is_dense(buffer) and buffer.nbytes <= _COPIED_BUFFER_BYTES
