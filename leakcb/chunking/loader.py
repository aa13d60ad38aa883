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
from leakcb.chunking.nesting import Nest, has_dim
from leakcb.chunking.outputs import Layout, OutputBuffer
from leakcb.chunking.sizing import Sizer
from leakcb.probes.malloc import trim_heap

# An output of unknown length grows by blocks of this share of its size, which is then what joining them takes extra.
_BLOCK_SHARE = 1 / 16


def apply_to_loader(
    fn: Callable[..., Any],
    loader: data.DataLoader[Any],
    *,
    sizer: Sizer,
    dims: list[int],
    out: Any,
    kwargs: Mapping[str, Any],
    module: nn.Module | None,
    device: torch.device | str | None,
    progress: bool,
    verify: bool,
) -> Any:
    expected = _expected_rows(loader)
    _check_out(loader, out, dims[0])
    if verify:
        check_order(loader)
    shared = Nest(dict(kwargs))
    kwargs = shared.rebuild(tensor if device is None else tensor.to(device) for tensor in shared.tensors.values())
    job: _LoaderFill | None = None
    with without_autocast_cache(), progress_bar(expected, progress) as advance:
        for value in loader:
            batch = Batch((value,), kwargs, dims, device, loaded=True)
            if job is None:
                # A collate function may drop or multiply samples, and then their number says nothing.
                trusted = loader.batch_size is None or batch.rows in (loader.batch_size, expected)
                callee = Callee(with_fields(fn, (value,), from_loader=True), module, batch)
                job = _LoaderFill(callee, batch, sizer, verify, out)
                job.expected = expected if trusted else None
            job.take_on(batch)
            if batch.rows or job.layout is None:
                work_through(job, advance)
            job.trimmer.between_chunks()
    if job is None:
        raise ValueError("the loader gave no batch, so the output's shape is unknown; check its data set and drop_last")
    return job.result()


class _LoaderFill(Fill):
    """Fills one buffer from many batches. Rows beyond those expected go to further blocks, joined at the end."""

    #: The rows that the loader is expected to give.
    expected: int | None = None
    #: The rows that are done: in all, before the current batch, and before the current block.
    _done = _before_batch = _before_block = 0
    #: The rows that the current block can hold.
    _capacity = 0
    #: The most elements that a row has had.
    _row_elements = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_checked = not self.verify
        self._full_blocks: collections.deque[tuple[OutputBuffer, int]] = collections.deque()

    def take_on(self, batch: Batch) -> None:
        self.batch = batch
        self.start = 0
        self._before_batch = self._done
        elements = sum(tensor.numel() for tensor in batch.tensors) // max(1, batch.rows)
        if elements > self._row_elements > 0:
            self.sizer.rows_grew(elements / self._row_elements)
        self._row_elements = max(self._row_elements, elements)

    def prepare(self, piece: range) -> range:
        # Batches are a split too, unless there is only one. A function for batches of one row may treat it as a whole.
        if not self.is_checked and self.batch.rows > 1 and len(piece) != self.expected:
            self.check()
            self.is_checked = True
        return piece

    def describe(self, piece: range) -> tuple[str, str]:
        start = self._before_batch + piece.start
        return f"the chunk of rows [{start}, {start + len(piece)})", f"rows [0, {start}) of the loader's were done"

    def keep(self, rows: range, result: Any) -> None:
        super().keep(rows, result)
        self._done += len(rows)

    def make_room(self, chunk: Nest, layout: Layout, piece: range) -> int:
        dim = self.batch.dim
        used = self._done - self._before_block
        if self.buffer.given:
            if self.layout is None:
                first = self.buffer.given[0]
                self._capacity = first.size(dim) if has_dim(first, dim) else self.expected or len(piece)
                self.buffer.prepare(chunk, layout.shapes(self._capacity), None)
            if used + len(piece) > self._capacity:
                raise ValueError(f"out has {self._capacity:,} rows, and the loader gives more; pass a longer one")
        elif self.layout is None or used + len(piece) > self._capacity:
            block = OutputBuffer(None)
            capacity = max(self.batch.rows, (self.expected or 0) - self._done, math.ceil(self._done * _BLOCK_SHARE))
            self.sizer.reserve(block.prepare(chunk, layout.shapes(capacity), self.batch.home))
            if used:
                self._full_blocks.append((self.buffer, used))
            self.buffer = block
            self._capacity = capacity
            self._before_block = self._done
        return self._done - self._before_block

    def result(self) -> Any:
        if self._done == self._capacity and not self._full_blocks:
            return self.buffer.value
        if self.buffer.given:
            raise ValueError(
                f"out has {self._capacity:,} rows, and the loader gave {self._done:,}. Those were written, and the "
                "rest of out was left as it was; pass an out of the right length"
            )
        return self._joined()

    def _joined(self) -> Any:
        """The blocks in one output. Each is freed once copied, and untouched pages take no memory on the host."""
        assert self.layout is not None
        blocks = self._full_blocks
        blocks.append((self.buffer, self._done - self._before_block))
        dim = self.batch.dim
        last = Nest(self.buffer.value)
        self.buffer = OutputBuffer(None)
        self.buffer.prepare(last, self.layout.shapes(self._done), None, replaces=True)
        start = 0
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
    sampler = loader.batch_sampler
    size = loader.batch_size
    if isinstance(sampler, list | tuple):
        return sum(map(len, sampler))
    with contextlib.suppress(TypeError, NotImplementedError):  # These are the two ways of having no length.
        if isinstance(loader.dataset, data.IterableDataset):
            count = len(loader.dataset)  # type: ignore[arg-type]
        elif type(sampler) is data.BatchSampler:
            count = len(sampler.sampler)  # type: ignore[arg-type]
            size = sampler.batch_size
        else:
            return None
        if size is not None:
            return count - count % size if getattr(sampler, "drop_last", False) else count
    return None


def _check_out(loader: data.DataLoader[Any], out: Any, dim: int) -> None:
    """Refuse an `out` that is the data set's own memory, unless each row is known to be read before it is written."""
    if out is None:
        return
    targets = OutputBuffer(out).tensors
    in_order = type(getattr(loader.batch_sampler, "sampler", None)) is data.SequentialSampler
    by_rows = type(loader.dataset) in (data.TensorDataset, Tensor) and loader.collate_fn is data.default_collate
    for tensor in References(loader.dataset).tensors:
        for path, target in targets.items():
            if in_order and by_rows and dim == 0 and isinstance(tensor, Tensor):
                overwrites = aliasing.overwrites_later_rows(target, tensor, 0)
            else:
                overwrites = aliasing.overlap(tensor, target)
            if overwrites:
                raise ValueError(f"out{path} overlaps the data set, whose later rows it could overwrite; pass another")
