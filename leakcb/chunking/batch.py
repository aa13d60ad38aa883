"""The arguments of a call, checked and ready to be cut into chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leakcb.chunking.checks.aliasing import same_elements
from leakcb.chunking.checks.warn import warn
from leakcb.chunking.nesting import Nest
from leakcb.support import torch_private


class Batch:
    """`tensors` are cut along `dims`. `shared`, the tensors in `kwargs`, go whole to every chunk.

    `overlaps` is given for tiles, with one number for each of `dims`.
    """

    def __init__(
        self,
        inputs: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        dims: Sequence[int],
        device: torch.device | str | None,
        overlaps: Sequence[int] | None = None,
    ) -> None:
        self.dims, self.dim, self.overlaps = dims, dims[0], overlaps
        self.device = None if device is None else torch.device(device)
        self._inputs = Nest(inputs)
        self._kwargs = Nest(dict(kwargs or {}))
        self.names = [f"inputs{path}" for path in self._inputs.tensors]
        given = list(self._inputs.tensors.values())
        # A tensor that is passed twice is one tensor in each chunk too, as autograd and in-place work can tell.
        self._firsts = [next(index for index, other in enumerate(given) if other is tensor) for tensor in given]
        self.tensors = [_versioned(tensor) for tensor in given]
        self.lengths = [self._length(dim) for dim in dims]
        self.rows = self.lengths[0]
        self.shared = [_versioned(self.move(tensor)) for tensor in self._kwargs.tensors.values()]

    @property
    def home(self) -> torch.device | None:
        """Where the output is gathered, if that is not where the function leaves it."""
        return None if self.device is None else self.tensors[0].device if self.tensors else torch.device("cpu")

    def others(self) -> list[Any]:
        """The arguments that are not tensors."""
        return [*self._inputs.others.values(), *self._kwargs.others.values()]

    def all_names(self) -> list[str]:
        """The names of `tensors`, and then of `shared`."""
        return [*self.names, *(f"kwargs{path}" for path in self._kwargs.tensors)]

    def cut(self, start: int, stop: int) -> list[Tensor]:
        return [tensor.narrow(self.dim, start, stop - start) for tensor in self.tensors]

    def take(self, rows: Sequence[int]) -> list[Tensor]:
        """Copies of these rows."""
        with torch.no_grad():
            return [torch.cat([tensor.narrow(self.dim, row, 1) for row in rows], self.dim) for tensor in self.tensors]

    def write_counts(self) -> list[int | None]:
        return [torch_private.write_count(tensor) for tensor in (*self.tensors, *self.shared)]

    def move(self, tensor: Tensor) -> Tensor:
        return tensor if self.device is None else tensor.to(self.device)

    def inputs(self, chunk: Iterable[Tensor]) -> tuple[Any, ...]:
        return tuple(self._inputs.rebuild(chunk))

    def call(self, fn: Callable[..., Any], chunk: Sequence[Tensor], shared: Iterable[Tensor] | None = None) -> Any:
        return fn(*self.inputs(self._moved(chunk)), **self._kwargs.rebuild(self.shared if shared is None else shared))

    def call_on(self, rows: Sequence[int], fn: Callable[..., Any], chunk: Sequence[Tensor]) -> Any:
        """Like `call`, where it is known which `rows` the chunk has."""
        return self.call(fn, chunk)

    def unsplit_rows(self) -> str | None:
        """The name of an argument that is not split although it is as long as the inputs."""
        for path, tensor in self._kwargs.tensors.items():
            # A weight has no rows, and whoever passes an input in kwargs as well means it to stay whole.
            if tensor.is_nested or isinstance(tensor, nn.Parameter) or not self._has_the_length(tensor.shape):
                continue
            if not any(same_elements(tensor, each) for each in self.tensors):
                return f"kwargs{path}"
        for name, nest in (("inputs", self._inputs), ("kwargs", self._kwargs)):
            for path, value in nest.others.items():
                if found := self._unsplit_in(value, name + path):
                    return found
        return None

    def warn_of_unsplit_rows(self) -> None:
        if name := self.unsplit_rows():
            warn(
                f"{name} is as long as the inputs but is not split, so every chunk gets all of it. If it has one entry "
                "a row, as a mask does, pass it as a tensor among the inputs: chunked_apply(lambda x, m: fn(x, mask=m),"
                " x, mask). If every chunk needs it whole, the result is right, and binding it with "
                "functools.partial avoids this warning."
            )

    def advice_on_fields(self) -> str | None:
        """What to write if the function has choked on a lone container."""
        (value, *rest) = self.inputs(self.tensors)
        if rest or not isinstance(value, Mapping | list | tuple):
            return None
        call = "model(**batch)" if isinstance(value, Mapping) else "model(batch[0])"
        return (
            f"leakcb: a chunk is one {type(value).__name__}. If the model takes its fields, write "
            f"chunked_apply(lambda batch: {call}, ..., module=model)"
        )

    def _unsplit_in(self, value: Any, name: str) -> str | None:
        if isinstance(value, Mapping):
            found = (self._unsplit_in(item, f"{name}[{key!r}]") for key, item in value.items())
            return next(filter(None, found), None)
        shape = value.shape if isinstance(value, np.ndarray) else (len(value),) if isinstance(value, list) else ()
        return name if self._has_the_length(shape) else None

    def _has_the_length(self, shape: Sequence[int]) -> bool:
        count = len(self.dims)
        here = [shape[dim] for dim in self.dims if -len(shape) <= dim < len(shape)]
        # A mask keeps its rows first when the inputs do not, and an image's mask often has no channels.
        elsewhere = shape[:1] if self.overlaps is None else shape[-count:]
        return self.lengths in (here, list(elsewhere))

    def _moved(self, chunk: Sequence[Tensor]) -> list[Tensor]:
        moved = {index: self.move(chunk[index]) for index in set(self._firsts)}
        return [moved[index] for index in self._firsts]

    def _length(self, dim: int) -> int:
        if not self.tensors:
            raise ValueError(
                "the inputs hold no tensor to split; pass a DataLoader alone, or tensors by position, also in tuples, "
                "lists, dicts or dataclasses (torch.from_numpy wraps an array; give a tokenizer return_tensors='pt')"
            )
        way_out = "pass a tensor that every chunk needs whole in kwargs"
        lengths = {}
        for name, tensor in zip(self.names, self.tensors, strict=True):
            if tensor.layout != torch.strided or tensor.is_nested:
                raise TypeError(f"{name} is sparse or nested, and cannot be split; make it dense, or {way_out}")
            if not -tensor.ndim <= dim < tensor.ndim:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, so no dim {dim} to split; {way_out}")
            lengths[name] = tensor.size(dim)
        if len(set(lengths.values())) > 1:
            listing = ", ".join(f"{name} has {length:,} rows" for name, length in lengths.items())
            raise ValueError(f"the inputs differ in length along dim {dim}: {listing}; {way_out}")
        return lengths[self.names[0]]


def checked_dim(dim: object) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim is {dim!r}; pass one int, the batch dimension of every input and output")
    return dim


def checked_kwargs(kwargs: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs is a {type(kwargs).__name__}; pass a dict of the function's keyword arguments")
    return kwargs or {}


def _versioned(tensor: Tensor) -> Tensor:
    """`tensor`, or an alias that counts its writes: those made in inference mode do not."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not (plain and tensor.is_inference() and torch.is_inference_mode_enabled()):
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        # Conjugation and negation are lazy: they are flags of the tensor, and are not in its storage.
        alias = alias.conj() if tensor.is_conj() else alias
        return torch_private.negated_view(alias) if tensor.is_neg() else alias
