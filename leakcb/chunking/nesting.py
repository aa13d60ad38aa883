"""Takes the tensors out of nested containers, and puts others in their places."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

_Builder = Callable[[Iterator[Tensor], Mapping[str, Any]], Any]
#: The types of a lazy module's tensors before its first call, which have no shape and no memory yet.
LAZY_TENSORS = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


class Nest:
    """The tensors in `value`, by path, such as `[0]['mask']`.

    torch's own pytrees do not look inside dataclasses or a `BatchEncoding`. Whatever holds no tensor is one
    entry of `others`, and is the very same object in every rebuilt nest. What `singled_out` accepts gets an entry
    of its own there, however deep it lies.
    """

    def __init__(self, value: Any, singled_out: Callable[[Any], bool] | None = None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.others: dict[str, Any] = {}
        self._singled_out = singled_out
        self._build = self._walk(value, "")

    def rebuild(self, tensors: Iterable[Tensor], others: Mapping[str, Any] = {}) -> Any:
        """A copy of the containers that holds `tensors`, in the order of `self.tensors`, and any new `others`."""
        return self._build(iter(tensors), others)

    def _walk(self, value: Any, path: str) -> _Builder:
        if isinstance(value, Tensor):
            self.tensors[path] = value
            return _next_tensor
        if not self._is_opened(value, path):
            self.others[path] = value
            return lambda _, others: others.get(path, value)
        label = "{}[{!r}]" if isinstance(value, (tuple, list, Mapping)) else "{}.{}"
        builders = {key: self._walk(child, label.format(path, key)) for key, child in _children(value)}
        if type(value) is tuple:
            return lambda tensors, others: tuple([build(tensors, others) for build in builders.values()])
        return lambda tensors, others: _like(value, {key: build(tensors, others) for key, build in builders.items()})

    def _is_opened(self, value: Any, path: str) -> bool:
        if _holds(value, _is_tensor):
            return True
        if self._singled_out is None or (path and self._singled_out(value)):
            return False
        return _holds(value, self._singled_out)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def has_dim(tensor: Tensor, dim: int) -> bool:
    return -tensor.ndim <= dim < tensor.ndim


def _next_tensor(tensors: Iterator[Tensor], _: Mapping[str, Any]) -> Tensor:
    return next(tensors)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, (dict, Mapping)):  # This comes before dataclasses, since a ModelOutput is both.
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return ()


def _holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    for _, child in _children(value):
        if type(child) not in _ATOMS and (is_wanted(child) or _holds(child, is_wanted)):
            return True
    return False


def _like(template: Any, children: dict[Any, Any]) -> Any:
    if type(template) is dict:
        return children
    if isinstance(template, list | tuple):
        make = getattr(template, "_make", type(template))
        return make(list(children.values()))
    if isinstance(template, Mapping) and not _copies_apart(template):
        return type(template)(children)  # type: ignore[call-arg]
    # A copy keeps what a constructor would lose or redo: a default factory, a __post_init__.
    result = copy.copy(template)
    for key, child in children.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # This also works on a frozen dataclass.
    return result


def _copies_apart(mapping: Mapping[Any, Any]) -> bool:
    """Whether writing to a shallow copy leaves `mapping` alone, which is not so for a wrapper around a dict."""
    return isinstance(mapping, dict) or (isinstance(mapping, MutableMapping) and hasattr(mapping, "__copy__"))
