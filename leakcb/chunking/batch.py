"""The arguments of a call, checked and ready to be cut into chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leakcb.chunking import columns
from leakcb.chunking.checks.aliasing import same_elements
from leakcb.chunking.nesting import Nest, has_dim, is_dense
from leakcb.support import torch_private

_KEEP_WHOLE = "pass what every chunk needs whole in kwargs"


class Batch:
    """`tensors` are cut along `dims`. `shared`, the tensors in `kwargs`, go whole to every chunk.

    `columns` are the sequences among the inputs that are as long as the batch. Those named in `split` are cut too.
    """

    def __init__(
        self,
        inputs: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        dims: Sequence[int],
        device: torch.device | str | None,
        *,
        tiled: bool = False,
        loaded: bool = False,
    ) -> None:
        self.dims = dims
        self.dim = dims[0]
        self.is_tiled = tiled
        #: Whether this is one of a loader's batches.
        self.is_loaded = loaded
        self.device = None if device is None else torch.device(device)
        self._inputs = Nest(inputs)
        self.names = [f"inputs{path}" for path in self._inputs.tensors]
        self.tensors = [_versioned(tensor) for tensor in self._inputs.tensors.values()]
        # A tensor that is passed twice is one tensor in each chunk too, as autograd and in-place work can tell.
        first_places: dict[int, int] = {}
        given = enumerate(self._inputs.tensors.values())
        self._firsts = [first_places.setdefault(id(tensor), index) for index, tensor in given]
        self._is_passed_as_cut = device is None and len(first_places) == len(self.tensors)
        self.lengths = [self._length(dim) for dim in dims] if self.tensors or tiled else [self._entries(inputs)]
        self.rows = self.lengths[0]
        is_column = None if tiled else functools.partial(columns.is_column, rows=self.rows)
        if self._inputs.others:
            self._inputs = Nest(inputs, is_column)
        self._kwargs = Nest(dict(kwargs), is_column)
        self.shared = [_versioned(self.move(tensor)) for tensor in self._kwargs.tensors.values()]
        self.columns = self._columns_in(self._inputs)
        self.split: Sequence[str] = list(self.columns)

    @property
    def home(self) -> torch.device | None:
        """Where the output is gathered, if that is not where the function leaves it."""
        if self.device is None:
            return None
        return self.tensors[0].device if self.tensors else torch.device("cpu")

    def others(self) -> list[Any]:
        """The arguments that are neither tensors nor columns."""
        inputs = [value for path, value in self._inputs.others.items() if path not in self.columns]
        return [*inputs, *self._kwargs.others.values()]

    def all_names(self) -> list[str]:
        """The names of `tensors`, and then of `shared`."""
        return [*self.names, *(f"kwargs{path}" for path in self._kwargs.tensors)]

    def cut(self, rows: range) -> list[Tensor]:
        return [tensor.narrow(self.dim, rows.start, len(rows)) for tensor in self.tensors]

    def take(self, rows: Sequence[int]) -> list[Tensor]:
        """Copies of these rows, which have no graph."""
        runs: list[list[int]] = []  # Each has a first row and a length.
        for row in rows:
            if runs and row == sum(runs[-1]):
                runs[-1][1] += 1
            else:
                runs.append([row, 1])
        with torch.no_grad():
            return [torch.cat([each.narrow(self.dim, *run) for run in runs], self.dim) for each in self.tensors]

    def write_counts(self) -> list[int | None]:
        return [torch_private.write_count(tensor) for tensor in (*self.tensors, *self.shared)]

    def move(self, tensor: Tensor) -> Tensor:
        return tensor if self.device is None else tensor.to(self.device)

    def inputs(self, chunk: Iterable[Tensor], rows: Sequence[int], stand_ins: Mapping[str, Any] = {}) -> Any:
        """The positional arguments for a chunk that has these `rows`."""
        others = dict(stand_ins)
        if rows != range(self.rows):
            for path in self.split:
                others[path] = columns.take(self.columns[path], rows)
        return self._inputs.rebuild(chunk, others)

    def call(
        self,
        fn: Callable[..., Any],
        chunk: Sequence[Tensor],
        rows: Sequence[int] = (),
        shared: Iterable[Tensor] | None = None,
        stand_ins: Mapping[str, Any] = {},
    ) -> Any:
        """Run `fn` on a chunk. `stand_ins` replace columns that are not split, by path."""
        inputs = self.inputs(self._moved(chunk), rows, stand_ins)
        return fn(*inputs, **self._kwargs.rebuild(self.shared if shared is None else shared, stand_ins))

    def whole_columns(self) -> dict[str, Any]:
        """The columns that every chunk gets in full, by path."""
        unsplit = {path: column for path, column in self.columns.items() if path not in self.split}
        return unsplit if self.is_loaded else {**unsplit, **self._columns_in(self._kwargs)}

    def unsplit_arguments(self) -> list[str]:
        """The names of the keyword arguments that are as long as the inputs."""
        if self.is_loaded:
            return []  # Nothing in kwargs can belong to the rows of one batch.
        paths = list(self._columns_in(self._kwargs))
        for path, tensor in self._kwargs.tensors.items():
            # A weight has no rows, and whoever passes an input in kwargs as well means it to stay whole.
            if tensor.is_nested or isinstance(tensor, nn.Parameter) or not self._has_the_length(tensor.shape):
                continue
            if not any(same_elements(tensor, each) for each in self.tensors):
                paths.append(path)
        return [f"kwargs{path}" for path in paths]

    def advice_on_fields(self) -> str | None:
        """What to write if the function has failed on a lone container."""
        value, *rest = self.inputs(self.tensors, range(self.rows))
        if rest or not self.tensors or not isinstance(value, Mapping | list | tuple):
            return None
        call = "model(**batch)" if isinstance(value, Mapping) else "model(batch[0])"
        return (
            f"leakcb: a chunk is one {type(value).__name__}. If the model takes its fields, write "
            f"chunked_apply(lambda batch: {call}, ..., module=model)"
        )

    def _columns_in(self, nest: Nest) -> dict[str, Any]:
        if self.is_tiled:
            return {}
        return {path: value for path, value in nest.others.items() if path and columns.is_column(value, self.rows)}

    def _has_the_length(self, shape: Sequence[int]) -> bool:
        here = [shape[dim] for dim in self.dims if -len(shape) <= dim < len(shape)]
        # A mask keeps its rows first when the inputs do not, and an image's mask often has no channels.
        elsewhere = shape[-len(self.dims) :] if self.is_tiled else shape[:1]
        return self.lengths in (here, list(elsewhere))

    def _moved(self, chunk: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._is_passed_as_cut:
            return chunk
        moved = {index: self.move(chunk[index]) for index in set(self._firsts)}
        return [moved[index] for index in self._firsts]

    def _entries(self, inputs: tuple[Any, ...]) -> int:
        """The rows of inputs that have no tensor."""
        lengths: dict[str, int] = {}
        for index, value in enumerate(inputs):
            lengths.update(columns.lengths(value, f"inputs[{index}]", arrays=self.is_loaded))
        if self.is_loaded and len(set(lengths.values())) != 1:
            raise TypeError(
                f"the loader gave a {type(inputs[0]).__name__} with no rows to count; "
                "make its collate_fn return tensors, or a list with one entry a row"
            )
        return _common_length(lengths, self.dim)

    def _length(self, dim: int) -> int:
        lengths = {}
        for name, tensor in zip(self.names, self.tensors, strict=True):
            if not is_dense(tensor):
                raise TypeError(f"{name} is sparse or nested, and cannot be split; make it dense, or {_KEEP_WHOLE}")
            if not has_dim(tensor, dim):
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, so no dim {dim} to split; {_KEEP_WHOLE}")
            lengths[name] = tensor.size(dim)
        return _common_length(lengths, dim)


def _common_length(lengths: dict[str, int], dim: int) -> int:
    if not lengths:
        raise ValueError(
            "the inputs hold no tensor to split; pass a DataLoader alone, a list with one entry a row, or tensors by "
            "position, also in tuples, lists, dicts or dataclasses (torch.from_numpy wraps an array)"
        )
    distinct = set(lengths.values())
    if len(distinct) > 1:
        listing = ", ".join(f"{name} has {length:,} rows" for name, length in lengths.items())
        raise ValueError(f"the inputs differ in length along dim {dim}: {listing}; {_KEEP_WHOLE}")
    return distinct.pop()


def checked_dim(dim: object) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim is {dim!r}; pass one int, the batch dimension of every input and output")
    return dim


def checked_kwargs(kwargs: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs is a {type(kwargs).__name__}; pass a dict of the function's keyword arguments")
    return kwargs or {}


def _versioned(tensor: Tensor) -> Tensor:
    """`tensor`, or an alias that counts its writes: those made in inference mode do not."""
    if not torch.is_inference_mode_enabled():
        return tensor
    plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.is_quantized
    if not (plain and tensor.is_inference()):
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        # Conjugation and negation are lazy: they are flags of the tensor, and are not in its storage.
        alias = alias.conj() if tensor.is_conj() else alias
        return torch_private.negated_view(alias) if tensor.is_neg() else alias
