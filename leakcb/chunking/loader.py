"""`chunked_apply` over a `DataLoader`."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data

from leakcb.chunking.batch import Batch
from leakcb.chunking.callee import Callee
from leakcb.chunking.checks import aliasing
from leakcb.chunking.checks.order import check_order
from leakcb.chunking.checks.references import References
from leakcb.chunking.fill import Fill
from leakcb.chunking.loop import progress_bar, work_through
from leakcb.chunking.modules import with_fields, without_autocast_cache
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Buffer, Layout
from leakcb.chunking.sizing import Sizer
from leakcb.probes.malloc import trim_heap

# An output of unknown length grows by blocks of this share of its size, which is then what joining them takes extra.
_BLOCK_SHARE = 1 / 16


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
    if verify:
        check_order(loader)
    shared = Nest(dict(kwargs))
    kwargs = shared.rebuild(tensor if device is None else tensor.to(device) for tensor in shared.tensors.values())
    job: _Gather | None = None
    with without_autocast_cache(), progress_bar(expected, progress) as advance:
        for value in loader:
            batch = Batch((value,), kwargs, [dim], device, loaded=True)
            if job is None:
                # A collate function may drop or multiply samples, and then their number says nothing.
                trusted = loader.batch_size is None or batch.rows in (loader.batch_size, expected)
                callee = Callee(with_fields(fn, (value,), from_loader=True), module, batch)
                job = _Gather(callee, batch, sizer, out, verify, expected if trusted else None)
            job.take_on(batch)
            if batch.rows or job.layout is None:
                work_through(job, advance)
            job.trimmer.between_chunks()
    if job is None:
        raise ValueError("the loader gave no batch, so the output's shape is unknown; check its data set and drop_last")
    return job.result()


class _Gather(Fill):
    """Fills one buffer from many batches. Rows beyond those expected go to further blocks, joined at the end."""

    def __init__(
        self, callee: Callee, batch: Batch, sizer: Sizer, out: Any, verify: bool, expected: int | None
    ) -> None:
        super().__init__(callee, batch, sizer, out, verify)
        self.is_checked = not verify
        self._expected = expected
        self._full_blocks: collections.deque[tuple[Buffer, int]] = collections.deque()
        self._before_batch = self._before_block = self._capacity = self._row_elements = 0
        self._done = 0

    def take_on(self, batch: Batch) -> None:
        self.batch, self._before_batch, self.start = batch, self._done, 0
        elements = sum(tensor.numel() for tensor in batch.tensors) // max(1, batch.rows)
        if elements > self._row_elements > 0:
            self.sizer.rows_grew(elements / self._row_elements)
        self._row_elements = max(self._row_elements, elements)

    def prepare(self, piece: range) -> range:
        # Batches are a split too, unless there is only one. A function for batches of one row may treat it as a whole.
        if not self.is_checked and self.batch.rows > 1 and len(piece) != self._expected:
            self.check()
            self.is_checked = True
        return piece

    def describe(self, piece: range) -> tuple[str, str]:
        start, stop = self._before_batch + piece.start, self._before_batch + piece.stop
        return f"the chunk of rows [{start}, {stop})", f"rows [0, {start}) of the loader's were done"

    def keep(self, rows: range, result: Any) -> None:
        super().keep(rows, result)
        self._done += len(rows)

    def make_room(self, chunk: Nest, layout: Layout, piece: range) -> int:
        used, rows, dim = self._done - self._before_block, len(piece), self.batch.dim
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
