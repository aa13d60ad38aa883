"""`chunked_apply` over a `DataLoader`."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks import aliasing
from leakcb.chunking.checks.references import References
from leakcb.chunking.checks.warn import warn
from leakcb.chunking.checks.watching import Watcher
from leakcb.chunking.fill import Fill
from leakcb.chunking.loop import progress_bar, run_rows, verify_job
from leakcb.chunking.modules import with_fields, without_autocast_cache
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Buffer, Layout
from leakcb.chunking.sizing import Sizer
from leakcb.probes.malloc import trim_heap

# An output of unknown length grows by blocks of this share of its size, which is then what joining them takes extra.
_BLOCK_SHARE = 1 / 16
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def apply_to_loader(
    fn: Callable[..., Any],
    loader: data.DataLoader[Any],
    *,
    sizer: Sizer,
    dim: int,
    out: Any,
    kwargs: Mapping[str, Any],
    module: nn.Module | None,
    device: torch.device | str | None,
    progress: bool,
    verify: bool,
) -> Any:
    expected = _expected_rows(loader)
    _check_out(loader, out, dim)
    if _is_shuffled(loader):
        warn("the loader shuffles, so the output's rows are not in the data set's order; make it with shuffle=False")
    shared = Nest(dict(kwargs))
    kwargs = shared.rebuild(tensor if device is None else tensor.to(device) for tensor in shared.tensors.values())
    watcher = Watcher(module, fn, *shared.others.values())
    job: _Gather | None = None
    with without_autocast_cache(), progress_bar(expected, progress) as advance, watcher.hooked():
        for value in loader:
            batch = _LoadedBatch(value, kwargs, dim, device)
            if job is None:
                # A collate function may drop or multiply samples, and then their number says nothing.
                trusted = loader.batch_size is None or batch.rows in (loader.batch_size, expected)
                call = with_fields(fn, (value,), from_loader=True)
                job = _Gather(call, batch, sizer, watcher, out, expected if trusted else None)
            job.take_on(batch)
            if verify and batch.rows > 1:
                verify_job(job)
                verify = False
            if batch.rows or job.layout is None:
                run_rows(job, advance)
            job.trimmer.between_chunks()
    if job is None:
        raise ValueError("the loader gave no batch, so the output's shape is unknown; check its data set and drop_last")
    if verify:
        warn("nothing was verified, since no batch had two rows; give the loader a larger batch_size")
    return job.result()


class _LoadedBatch(Batch):
    """A loader's batch. Whatever in it has one entry a row is cut, since names and texts come in lists."""

    def __init__(self, value: Any, kwargs: Mapping[str, Any], dim: int, device: torch.device | str | None) -> None:
        self._value = value
        super().__init__((value,), kwargs, [dim], device)

    def call_on(self, rows: Sequence[int], fn: Callable[..., Any], chunk: Sequence[Tensor]) -> Any:
        others = self._inputs.others if len(rows) < self.rows else {}
        if not self.tensors:
            inputs = (self._rows_of(self._value, rows) if others else self._value,)
        else:
            cut = {path: self._rows_of(value, rows) for path, value in others.items()}
            inputs = self._inputs.rebuild(self._moved(chunk), cut)
        return fn(*inputs, **self._kwargs.rebuild(self.shared))

    def unsplit_rows(self) -> str | None:
        return None  # Nothing in kwargs can belong to the rows of one batch.

    def _rows_of(self, value: Any, rows: Sequence[int]) -> Any:
        if isinstance(value, Mapping):
            return {key: self._rows_of(item, rows) for key, item in value.items()}
        if isinstance(value, np.ndarray) and value.shape[:1] == (self.rows,):
            return value[list(rows)]
        if type(value) not in (list, tuple):
            return value
        if len(value) == self.rows:
            return type(value)(value[row] for row in rows)
        return type(value)(self._rows_of(item, rows) for item in value)

    def _length(self, dim: int) -> int:
        if self.tensors:
            return super()._length(dim)
        fields = list(self._value.values()) if isinstance(self._value, Mapping) else [self._value]
        if not all(isinstance(field, list | tuple | np.ndarray) for field in fields) or len({*map(len, fields)}) != 1:
            raise TypeError(
                f"the loader gave a {type(self._value).__name__} with no rows to count; "
                "make its collate_fn return tensors, or a list with one entry a row"
            )
        return len(fields[0])


class _Gather(Fill):
    """Fills one buffer from many batches. Rows beyond those expected go to further blocks, joined at the end."""

    def __init__(
        self, fn: Callable[..., Any], batch: Batch, sizer: Sizer, watcher: Watcher, out: Any, expected: int | None
    ) -> None:
        super().__init__(fn, batch, sizer, watcher, out)
        self._expected = expected
        self._full_blocks: collections.deque[tuple[Buffer, int]] = collections.deque()
        self._before_batch = self._before_block = self._capacity = self._row_elements = 0
        self._done = 0

    def take_on(self, batch: Batch) -> None:
        self.batch, self._before_batch = batch, self._done
        elements = sum(tensor.numel() for tensor in batch.tensors) // max(1, batch.rows)
        if elements > self._row_elements > 0:
            self.sizer.rows_grew(elements / self._row_elements)
        self._row_elements = max(self._row_elements, elements)

    def describe(self, start: int, stop: int) -> tuple[str, str]:
        start, stop = self._before_batch + start, self._before_batch + stop
        return f"rows [{start}, {stop})", f"rows [0, {start}) of the loader's were done"

    def keep(self, start: int, stop: int, result: Any) -> None:
        super().keep(start, stop, result)
        self._done += stop - start

    def make_room(self, chunk: Nest, layout: Layout, start: int, stop: int) -> int:
        used, rows, dim = self._done - self._before_block, stop - start, self.batch.dim
        if self.buffer.is_given:
            if self.layout is None:
                first = next(iter(self.buffer.tensors.values()))
                self._capacity = first.size(dim) if -first.ndim <= dim < first.ndim else self._expected or rows
                self.buffer.prepare(chunk, layout.shapes(self._capacity), None)
            if used + rows > self._capacity:
                raise ValueError(f"out has {self._capacity:,} rows, and the loader gives more; pass a longer one")
        elif self.layout is None or used + rows > self._capacity:
            block = Buffer(None)
            capacity = max(self.batch.rows, (self._expected or 0) - self._done, math.ceil(self._done * _BLOCK_SHARE))
            self.sizer.reserve(block.prepare(chunk, layout.shapes(capacity), self.batch.home))
            if used:
                self._full_blocks.append((self.buffer, used))
            self.buffer, self._capacity, self._before_block, used = block, capacity, self._done, 0
        return used

    def result(self) -> Any:
        if self._done == self._capacity and not self._full_blocks:
            return self.buffer.value
        if self.buffer.is_given:
            raise ValueError(
                f"out has {self._capacity:,} rows, and the loader gave {self._done:,}. Those were written, and the "
                "rest of out was left as it was; pass an out of the right length"
            )
        return self._joined()

    def _joined(self) -> Any:
        """The blocks in one output. Each is freed once copied, and untouched pages take no memory on the host."""
        blocks, dim, start = self._full_blocks, self.batch.dim, 0
        blocks.append((self.buffer, self._done - self._before_block))
        last = Nest(self.buffer.value)
        shapes = {path: (*like.shape[:dim], self._done, *like.shape[dim:][1:]) for path, like in last.tensors.items()}
        self.buffer = Buffer(None)
        self.buffer.prepare(last, shapes, None, replaces=True)
        while blocks:
            block, rows = blocks.popleft()
            for path, target in self.buffer.tensors.items():
                target.narrow(dim, start, rows).copy_(block.tensors[path].narrow(dim, 0, rows))
            start += rows
            del block
            trim_heap()
        return self.buffer.value


def _expected_rows(loader: data.DataLoader[Any]) -> int | None:
    """How many samples the loader says it will give."""
    sampler, size = loader.batch_sampler, loader.batch_size
    if isinstance(sampler, list | tuple):
        return sum(map(len, sampler))
    with contextlib.suppress(TypeError, NotImplementedError):  # These are the two ways of having no length.
        if isinstance(loader.dataset, data.IterableDataset):
            count = len(loader.dataset)  # type: ignore[arg-type]
        elif type(sampler) is data.BatchSampler:
            count, size = len(sampler.sampler), sampler.batch_size  # type: ignore[arg-type]
        else:
            return None
        if size is not None:
            return count - count % size if getattr(sampler, "drop_last", False) else count
    return None


def _is_shuffled(loader: data.DataLoader[Any]) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    arrives_unordered = loader.num_workers > 1 and not getattr(loader, "in_order", True)
    return isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", None) is True or arrives_unordered


def _check_out(loader: data.DataLoader[Any], out: Any, dim: int) -> None:
    """Refuse an `out` that is the data set's own memory, unless each row is known to be read before it is written."""
    targets = Buffer(out).tensors
    in_order = type(getattr(loader.batch_sampler, "sampler", None)) is data.SequentialSampler
    by_rows = type(loader.dataset) in (data.TensorDataset, Tensor) and loader.collate_fn is data.default_collate
    for tensor in References(loader.dataset).tensors if targets else ():
        for path, target in targets.items():
            is_plain = in_order and by_rows and dim == 0 and isinstance(tensor, Tensor)
            if aliasing.overwrites_later_rows(target, tensor, 0) if is_plain else aliasing.overlap(tensor, target):  # type: ignore[arg-type]
                raise ValueError(f"out{path} overlaps the data set, whose later rows it could overwrite; pass another")
