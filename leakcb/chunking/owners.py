"""Finds the module or the optimizer that has a tensor among its state."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from leakcb.heap.roots import find_roots
from leakcb.heap.tracked import instances

_CONTAINERS = (dict, list, tuple, set, collections.deque)
# An optimizer's state is two containers deep, and L-BFGS keeps lists in there.
_MAX_DEPTH = 4
_MAX_REACHED = 200_000
_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType)


def owner_of(tensor: Tensor) -> str | None:
    """Say whose state the tensor is, if a module or an optimizer that is still in use has this very object."""
    if _find(tensor) is None:
        return None
    gc.collect()  # The owner may be garbage in a cycle.
    return _find(tensor)


def _find(tensor: Tensor) -> str | None:
    candidates = gc.get_objects() + (_reachable() if gc.get_freeze_count() else [])
    for owner in instances(candidates, nn.Module, Optimizer):
        for name, value in _state(owner):
            if _holds(value, tensor):
                return f"{'' if value is tensor else 'in '}the {name} of a {type(owner).__name__}"
    return None


def _state(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        if name in ("_parameters", "_buffers") and issubclass(type(value), dict):
            yield from list(dict.items(value))
        else:
            yield name, value


def _holds(value: Any, tensor: Tensor) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        if id(tensor) in map(id, level):
            return True
        containers = [each for each in level if issubclass(type(each), _CONTAINERS)]
        if not containers:
            return False
        level = gc.get_referents(*containers)
    return id(tensor) in map(id, level)


def _reachable() -> list[Any]:
    """What the user's variables lead to. The collector does not list frozen objects, such as a preloaded model."""
    roots = find_roots()
    level = [value for _, value in roots.first + roots.later]
    found: dict[int, Any] = {}
    while level and len(found) < _MAX_REACHED:
        new = {id(each): each for each in level if gc.is_tracked(each) and not issubclass(type(each), _CODE)}
        new = {key: new[key] for key in new.keys() - found.keys()}
        found.update(new)
        level = gc.get_referents(*new.values())
    return list(found.values())
