"""Checks that the chunks' outputs, and a given `out`, fit together."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.nesting import Nest


class Layout:
    """What the first chunk returned, which every other chunk must match."""

    def __init__(self, first: Nest, rows: int, batch: Batch) -> None:
        self._batch = batch
        self._others = first.others
        for path, value in first.others.items():
            if not _is_constant(value) or (not path and value is not None):
                raise TypeError(
                    f"output{path} is a {type(value).__name__}, which cannot be joined across chunks; return tensors, "
                    "or leave it out (for a Hugging Face cache, pass use_cache=False to the model)"
                )
        self.shapes = {path: self._whole_shape(path, tensor, rows) for path, tensor in first.tensors.items()}
        self._dtypes = {path: tensor.dtype for path, tensor in first.tensors.items()}

    def check(self, chunk: Nest, rows: int) -> None:
        if chunk.tensors.keys() != self.shapes.keys() or chunk.others.keys() != self._others.keys():
            raise ValueError(
                f"the output's structure differs between chunks: first {_listing(*self.shapes, *self._others)}, "
                f"now {_listing(*chunk.tensors, *chunk.others)}; return the same fields for every chunk"
            )
        for path, value in chunk.others.items():
            if not _is_constant(value) or value != self._others[path]:
                raise ValueError(
                    f"output{path} differs between chunks: first {self._others[path]!r}, now {value!r}; "
                    "return it as a tensor with one entry a row"
                )
        for path, tensor in chunk.tensors.items():
            if self._whole_shape(path, tensor, rows) != self.shapes[path]:
                expected = _with_rows(self.shapes[path], self._batch.dim, rows)
                raise ValueError(
                    f"the shape of output{path} differs between chunks: {tuple(tensor.shape)} where the first chunk "
                    f"implies {expected}; pad every chunk's output to one shape"
                )
            if tensor.dtype != self._dtypes[path]:
                raise ValueError(
                    f"the dtype of output{path} differs between chunks: first {self._dtypes[path]}, "
                    f"now {tensor.dtype}; cast it to one"
                )

    def check_out(self, out: Nest) -> None:
        if out.tensors.keys() != self.shapes.keys():
            raise ValueError(
                f"the function returns {_listing(*self.shapes)}, but out has {_listing(*out.tensors, name='out')}; "
                "nest out in the same way"
            )
        for path, tensor in out.tensors.items():
            if tensor.shape != self.shapes[path]:
                raise ValueError(f"out{path} has shape {tuple(tensor.shape)}; the output needs {self.shapes[path]}")
            if not torch.can_cast(self._dtypes[path], tensor.dtype):
                raise ValueError(f"out{path} is {tensor.dtype}, which cannot hold the output's {self._dtypes[path]}")

    def _whole_shape(self, path: str, tensor: Tensor, rows: int) -> tuple[int, ...]:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"output{path} is sparse or nested, and cannot be joined; return a dense tensor")
        dim = self._batch.dim
        if not -tensor.ndim <= dim < tensor.ndim or tensor.size(dim) != rows:
            hint = "give squeeze() a dim, and " if rows == 1 else ""
            raise ValueError(
                f"output{path} has shape {tuple(tensor.shape)} for a chunk of {rows} rows, so it lacks the batch "
                f"dimension at dim {dim}; {hint}return one entry a row, or use chunked_backward for a loss"
            )
        return _with_rows(tuple(tensor.shape), dim, self._batch.rows)


def check_overlap(out: Nest, batch: Batch) -> None:
    """Refuse an `out` whose early rows are memory that later chunks still read."""
    for path, target in out.tensors.items():
        if not target.numel() or not -target.ndim <= batch.dim < target.ndim:
            continue
        if any(shares_storage(target, tensor) and tensor.data_ptr() == target.data_ptr() for tensor in batch.shared):
            raise ValueError(f"out{path} is also in kwargs, so later chunks would read updated rows; pass a clone")
        for name, tensor in zip(batch.names, batch.tensors, strict=True):
            if shares_storage(target, tensor) and _rows_cross(target, tensor, batch.dim):
                raise ValueError(f"out{path} overlaps other rows of {name}, which it would overwrite; pass a clone")


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.layout == b.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


def _rows_cross(a: Tensor, b: Tensor, dim: int) -> bool:
    def extent(tensor: Tensor) -> int:
        steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return (steps + 1) * tensor.element_size()

    offset = b.data_ptr() - a.data_ptr()
    if a.size(dim) < 2 or not b.numel() or offset >= extent(a) or -offset >= extent(b):
        return False
    step = a.stride(dim) * a.element_size()
    if step != b.stride(dim) * b.element_size():
        return True
    # Rows cross if the two are whole rows apart, as x[1:] and x[:-1] are.
    # Other offsets select different columns of the same rows.
    return step <= abs(offset) < step * a.size(dim)


def _is_constant(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_constant, value.values()))
    if isinstance(value, list | tuple):
        # A list that holds anything but None may well have one entry for each row.
        return all(item is None for item in value)
    return value is None or isinstance(value, str | int | float | enum.Enum)


def _with_rows(shape: tuple[int, ...], dim: int, rows: int) -> tuple[int, ...]:
    return tuple(rows if axis == dim % len(shape) else size for axis, size in enumerate(shape))


def _listing(*paths: str, name: str = "output") -> str:
    return ", ".join(name + path for path in paths) or "no tensor"
