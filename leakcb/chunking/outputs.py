"""Checks that the chunks' outputs fit together, and holds the output that they are gathered in."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.aliasing import any_overlap
from leakcb.chunking.checks.refusal import OutputMismatch, Refusal
from leakcb.chunking.nesting import Nest, has_dim, is_dense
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
        self._dims = dims
        self._others = first.others
        for path, value in first.others.items():
            if not _is_constant(value) or (not path and value is not None):
                raise TypeError(
                    f"output{path} is a {type(value).__name__}, which cannot be joined across chunks; return tensors, "
                    "or leave it out (for a Hugging Face cache, pass use_cache=False to the model)"
                )
        _check_dense(first)
        self._shapes = {path: tuple(tensor.shape) for path, tensor in first.tensors.items()}
        self._dtypes = {path: tensor.dtype for path, tensor in first.tensors.items()}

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
        dim = self._dims[0]
        for path, tensor in chunk.tensors.items():
            if not has_dim(tensor, dim) or tensor.size(dim) != rows:
                hint = "give squeeze() a dim, and " if rows == 1 else ""
                raise OutputMismatch(
                    f"output{path} has shape {tuple(tensor.shape)} for a chunk of {rows} rows, so it lacks the batch "
                    f"dimension at dim {dim}; {hint}return one entry a row, or use chunked_backward for a loss"
                )
            expected = self.shape(path, [rows])
            if tensor.shape != expected:
                raise Refusal(
                    f"the shape of output{path} differs between chunks: {tuple(tensor.shape)} where an earlier chunk "
                    f"implies {expected}, so rows depend on each other. If they are padded, pad every chunk's output "
                    "to one shape, or pool over the length that varies."
                )

    def check_structure(self, chunk: Nest) -> None:
        if chunk.tensors.keys() != self._shapes.keys() or chunk.others.keys() != self._others.keys():
            raise OutputMismatch(
                f"the output's structure differs between chunks: first {_listing(*self._shapes, *self._others)}, "
                f"now {_listing(*chunk.tensors, *chunk.others)}; return the same fields for every chunk"
            )
        for path, value in chunk.others.items():
            if not _is_constant(value) or value != self._others[path]:
                raise OutputMismatch(
                    f"output{path} differs between chunks: first {self._others[path]!r}, now {value!r}; "
                    "return it as a tensor with one entry a row"
                )
        _check_dense(chunk)
        for path, tensor in chunk.tensors.items():
            if tensor.dtype != self._dtypes[path]:
                raise OutputMismatch(
                    f"the dtype of output{path} differs between chunks: first {self._dtypes[path]}, "
                    f"now {tensor.dtype}; cast it to one"
                )


class OutputBuffer:
    """The whole output: the caller's `out`, or one that is made once its shapes are known."""

    def __init__(self, out: Any) -> None:
        self.value = out
        self.tensors = Nest(out).tensors
        #: The tensors of the caller's `out`.
        self.given = list(self.tensors.values())
        if out is not None and not self.given:
            raise TypeError(f"out is a {type(out).__name__} with no tensor; wrap an array in torch.from_numpy")

    def prepare(self, first: Nest, shapes: Shapes, home: torch.device | None, *, replaces: bool = False) -> int:
        """Check the caller's `out`, or make one on `home`. Return the bytes that this took on the host.

        One that `replaces` other memory as it is filled need not fit beside it.
        """
        if self.given:
            self._check(first, shapes)
            return 0
        wanted = [(shapes[path], like.dtype, home or like.device) for path, like in first.tensors.items()]
        sizes = [(math.prod(shape) * dtype.itemsize, device.type) for shape, dtype, device in wanted]
        host_bytes = sum(size for size, kind in sizes if kind == "cpu")
        try:
            # Linux would grant the allocation, and kill the process once the rows are written.
            if host_bytes > _CHECKED_OUTPUT_BYTES and not replaces:
                available = host_available_bytes()
                if host_bytes > available:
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
        self.value = first.rebuild(tensors)
        self.tensors = dict(zip(first.tensors, tensors, strict=True))
        return host_bytes

    def apart(self, chunk: Nest) -> dict[str, Tensor]:
        """A chunk's outputs. A view of `out` is copied: it could be overwritten first, as when two inputs swap."""
        if not self.given:
            return chunk.tensors
        return {path: each.clone() if any_overlap([each], self.given) else each for path, each in chunk.tensors.items()}

    def check_values(self, values: Mapping[str, Tensor], *, is_sample: bool = False) -> None:
        """Refuse values that a narrower `out` would wrap or turn into infinity. Fractions may be rounded.

        A sample stands for the whole output, so its values must not all vanish either.
        """
        for path, value in values.items():
            target = self.tensors.get(path)
            if target is None or value.dtype == target.dtype or value.is_meta:
                continue
            if not value.numel() or not torch.can_cast(value.dtype, target.dtype):
                continue
            lost = _lost_in_cast(value, target.dtype, is_sample)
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
            dtype = first.tensors[path].dtype
            if not torch.can_cast(dtype, tensor.dtype):
                raise ValueError(f"out{path} is {tensor.dtype}, which cannot hold the output's {dtype}")


def _lost_in_cast(value: Tensor, dtype: torch.dtype, is_sample: bool) -> Tensor:
    back = value.to(dtype)
    if not value.is_complex():
        back = back.real
    back = back.to(value.dtype)
    if not rounding.is_continuous(value):
        return back != value if dtype.is_signed else (back != value) | (value < 0)
    lost = value.isfinite() & ~back.isfinite()
    if is_sample and torch.finfo(dtype).bits >= 16:
        lost |= (back - value).abs() > _LOST_SHARE * rounding.magnitudes(value).max()
    return lost


def _check_dense(chunk: Nest) -> None:
    for path, tensor in chunk.tensors.items():
        if not is_dense(tensor):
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
