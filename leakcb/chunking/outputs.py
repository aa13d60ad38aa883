"""Checks that the chunks' outputs fit together, and holds the output that they are gathered in."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks.aliasing import overlap
from leakcb.chunking.checks.refusal import Misfit, Refusal
from leakcb.chunking.nesting import Nest
from leakcb.model.sizes import MIB, format_bytes
from leakcb.probes.limits import host_available_bytes
from leakcb.support.oom_errors import is_out_of_memory

Shapes = dict[str, tuple[int, ...]]

# Reading the free memory costs more than a small output could, so only a larger one is checked against it.
_CHECKED_OUTPUT_BYTES = 64 * MIB
# Rounding to bfloat16 loses less than this share of the largest value.
_LOST_SHARE = 0.01


class Layout:
    """What the first chunk returned, which every other chunk must match in all but its lengths along `dims`."""

    def __init__(self, first: Nest, dims: Sequence[int]) -> None:
        self._dims, self._others = dims, first.others
        for path, value in first.others.items():
            if not _is_constant(value) or (not path and value is not None):
                raise TypeError(
                    f"output{path} is a {type(value).__name__}, which cannot be joined across chunks; return tensors, "
                    "or leave it out (for a Hugging Face cache, pass use_cache=False to the model)"
                )
        _check_dense(first)
        self._shapes = {path: tuple(tensor.shape) for path, tensor in first.tensors.items()}
        self.dtypes = {path: tensor.dtype for path, tensor in first.tensors.items()}

    def shape(self, path: str, lengths: Sequence[int]) -> tuple[int, ...]:
        """The shape of an output that has these lengths along `dims`."""
        shape = list(self._shapes[path])
        for dim, length in zip(self._dims, lengths, strict=True):
            shape[dim] = length
        return tuple(shape)

    def shapes(self, rows: int) -> Shapes:
        return {path: self.shape(path, [rows]) for path in self._shapes}

    def check(self, chunk: Nest, rows: int) -> None:
        self.check_structure(chunk)
        check_rows(chunk, self._dims[0], rows)
        for path, tensor in chunk.tensors.items():
            if tensor.shape != (expected := self.shape(path, [rows])):
                raise ValueError(
                    f"the shape of output{path} differs between chunks: {tuple(tensor.shape)} where the first chunk "
                    f"implies {expected}; pad every chunk's output to one shape, or pool over the length that varies"
                )

    def check_structure(self, chunk: Nest) -> None:
        if chunk.tensors.keys() != self._shapes.keys() or chunk.others.keys() != self._others.keys():
            raise ValueError(
                f"the output's structure differs between chunks: first {_listing(*self._shapes, *self._others)}, "
                f"now {_listing(*chunk.tensors, *chunk.others)}; return the same fields for every chunk"
            )
        for path, value in chunk.others.items():
            if not _is_constant(value) or value != self._others[path]:
                raise ValueError(
                    f"output{path} differs between chunks: first {self._others[path]!r}, now {value!r}; "
                    "return it as a tensor with one entry a row"
                )
        _check_dense(chunk)
        for path, tensor in chunk.tensors.items():
            if tensor.dtype != self.dtypes[path]:
                raise ValueError(
                    f"the dtype of output{path} differs between chunks: first {self.dtypes[path]}, "
                    f"now {tensor.dtype}; cast it to one"
                )


class Buffer:
    """The whole output: the caller's `out`, or one that is made once its shapes are known."""

    def __init__(self, out: Any) -> None:
        self.value, self.tensors = out, Nest(out).tensors
        self.is_given = out is not None
        if self.is_given and not self.tensors:
            raise TypeError(f"out is a {type(out).__name__} with no tensor; wrap an array in torch.from_numpy")

    def prepare(self, first: Nest, shapes: Shapes, home: torch.device | None, *, replaces: bool = False) -> int:
        """Check the caller's `out`, or make one on `home`. Return the bytes that this took on the host.

        One that `replaces` other memory as it is filled need not fit beside it.
        """
        if self.is_given:
            self._check(first, shapes)
            return 0
        wanted = [(shapes[path], like.dtype, home or like.device) for path, like in first.tensors.items()]
        sizes = [(math.prod(shape) * dtype.itemsize, device.type) for shape, dtype, device in wanted]
        host_bytes = sum(size for size, kind in sizes if kind == "cpu")
        try:
            # Linux would grant the allocation, and kill the process once the rows are written.
            checked = host_bytes > _CHECKED_OUTPUT_BYTES and not replaces
            if checked and host_bytes > (available := host_available_bytes()):
                raise MemoryError(f"{format_bytes(available)} of host memory is available")
            with torch.inference_mode(False):  # Autograd would reject an inference tensor later.
                tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in wanted]
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise torch.cuda.OutOfMemoryError(
                f"the whole output, {format_bytes(sum(size for size, _ in sizes))}, does not fit; pass a memory-mapped "
                "tensor as out, or keep the inputs on the host and pass device"
            ) from error
        self.value, self.tensors = first.rebuild(tensors), dict(zip(first.tensors, tensors, strict=True))
        return host_bytes

    def apart(self, chunk: Nest) -> dict[str, Tensor]:
        """A chunk's outputs. A view of `out` is copied: it could be overwritten first, as when two inputs swap."""
        targets = self.tensors.values() if self.is_given else ()
        return {
            path: value.clone() if any(overlap(value, target) for target in targets) else value
            for path, value in chunk.tensors.items()
        }

    def check_values(self, values: Mapping[str, Tensor], *, is_sample: bool = False) -> None:
        """Refuse values that a narrower `out` would wrap or turn into infinity. Fractions may be rounded.

        A sample stands for the whole output, so its values must not all vanish either.
        """
        for path, value in values.items() if self.is_given else ():
            target = self.tensors.get(path)
            if target is None or value.dtype == target.dtype or value.is_meta or not value.numel():
                continue
            if not torch.can_cast(value.dtype, target.dtype):
                continue
            back = value.to(target.dtype)
            back = (back.real if back.is_complex() and not value.is_complex() else back).to(value.dtype)
            if value.is_floating_point() or value.is_complex():
                lost = value.isfinite() & ~back.isfinite()
                if is_sample and torch.finfo(target.dtype).bits >= 16:
                    lost |= (back - value).abs() > _LOST_SHARE * value.abs().nan_to_num(0, 0).max()
            else:
                lost = back != value
                if not target.dtype.is_signed:
                    lost |= value < 0
            if lost.any():
                raise Refusal(
                    f"out{path} is {target.dtype}, which cannot hold the output's value {value[lost][0].item():g}; "
                    f"make it {value.dtype}"
                )

    def _check(self, first: Nest, shapes: Shapes) -> None:
        if self.tensors.keys() != shapes.keys():
            raise ValueError(
                f"the function returns {_listing(*shapes)}, but out has {_listing(*self.tensors, name='out')}; "
                "nest out in the same way"
            )
        for path, tensor in self.tensors.items():
            if tensor.shape != shapes[path]:
                raise ValueError(f"out{path} has shape {tuple(tensor.shape)}; the output needs {shapes[path]}")
            if not torch.can_cast(dtype := first.tensors[path].dtype, tensor.dtype):
                raise ValueError(f"out{path} is {tensor.dtype}, which cannot hold the output's {dtype}")


def check_rows(chunk: Nest, dim: int, rows: int) -> None:
    for path, tensor in chunk.tensors.items():
        if not -tensor.ndim <= dim < tensor.ndim or tensor.size(dim) != rows:
            hint = "give squeeze() a dim, and " if rows == 1 else ""
            raise Misfit(
                f"output{path} has shape {tuple(tensor.shape)} for a chunk of {rows} rows, so it lacks the batch "
                f"dimension at dim {dim}; {hint}return one entry a row, or use chunked_backward for a loss"
            )


def _check_dense(chunk: Nest) -> None:
    for path, tensor in chunk.tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"output{path} is sparse or nested, and cannot be joined; return a dense tensor")
        if tensor.is_quantized:
            raise TypeError(f"output{path} is quantized, and cannot be joined; return its dequantize()")


def _is_constant(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_constant, value.values()))
    if isinstance(value, list | tuple):
        # A list that holds anything but None may well have one entry for each row.
        return all(item is None for item in value)
    return value is None or isinstance(value, str | int | float | enum.Enum)


def _listing(*paths: str, name: str = "output") -> str:
    return ", ".join(name + path for path in paths) or "no tensor"
