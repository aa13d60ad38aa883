"""The arguments of a call, checked and ready to be cut into chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.nesting import Nest
from leakcb.support import torch_private


class Batch:
    """`tensors` are cut along `dim`. `shared`, the tensors in `kwargs`, go whole to every chunk."""

    def __init__(
        self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any] | None, dim: int, device: torch.device | str | None
    ) -> None:
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise TypeError(f"dim is {dim!r}; pass one int, the batch dimension of every input and output")
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs is a {type(kwargs).__name__}; pass a dict of the function's keyword arguments")
        self.dim = dim
        self.device = None if device is None else torch.device(device)
        self._inputs = Nest(inputs)
        self._kwargs = Nest(dict(kwargs or {}))
        self.names = [f"inputs{path}" for path in self._inputs.tensors]
        self.tensors = [_versioned(tensor) for tensor in self._inputs.tensors.values()]
        self.rows = self._count_rows()
        self.shared = [_versioned(self.move(tensor)) for tensor in self._kwargs.tensors.values()]

    def cut(self, start: int, stop: int) -> list[Tensor]:
        return [tensor.narrow(self.dim, start, stop - start) for tensor in self.tensors]

    def write_counts(self) -> list[int | None]:
        return [torch_private.write_count(tensor) for tensor in (*self.tensors, *self.shared)]

    def move(self, tensor: Tensor) -> Tensor:
        return tensor if self.device is None else tensor.to(self.device)

    def inputs(self, chunk: Iterable[Tensor]) -> tuple[Any, ...]:
        return tuple(self._inputs.rebuild(chunk))

    def call(self, fn: Callable[..., Any], chunk: Iterable[Tensor], shared: Iterable[Tensor] | None = None) -> Any:
        kwargs = self._kwargs.rebuild(self.shared if shared is None else shared)
        return fn(*self.inputs(map(self.move, chunk)), **kwargs)

    def _count_rows(self) -> int:
        if not self.tensors:
            raise ValueError(
                "the inputs hold no tensor to split; pass tensors by position, alone or in tuples, lists, dicts or "
                "dataclasses (torch.from_numpy wraps an array without a copy)"
            )
        way_out = "pass a tensor that every chunk needs whole in kwargs"
        lengths = {}
        for name, tensor in zip(self.names, self.tensors, strict=True):
            if tensor.layout != torch.strided or tensor.is_nested:
                raise TypeError(f"{name} is sparse or nested, and cannot be split; make it dense, or {way_out}")
            if not -tensor.ndim <= self.dim < tensor.ndim:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, so no dim {self.dim} to split; {way_out}")
            lengths[name] = tensor.size(self.dim)
        if len(set(lengths.values())) > 1:
            listing = ", ".join(f"{name} has {length:,} rows" for name, length in lengths.items())
            raise ValueError(f"the inputs differ in length along dim {self.dim}: {listing}; {way_out}")
        return lengths[self.names[0]]


def _versioned(tensor: Tensor) -> Tensor:
    """`tensor`, or an alias that counts its writes: those made in inference mode do not."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided
    if not (plain and tensor.is_inference() and torch.is_inference_mode_enabled()):
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
