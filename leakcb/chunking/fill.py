"""`chunked_apply` over rows, without gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks import aliasing
from leakcb.chunking.checks.watching import Watcher
from leakcb.chunking.loop import Job
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Buffer, Layout
from leakcb.chunking.sizing import Sizer


class Fill(Job):
    """Copies each chunk's output into its place in one buffer."""

    def __init__(self, fn: Callable[..., Any], batch: Batch, sizer: Sizer, watcher: Watcher, out: Any) -> None:
        super().__init__(fn, batch, sizer, watcher)
        self.buffer = Buffer(out)
        self.layout: Layout | None = None
        self._in_place = False
        if out is not None:
            aliasing.check_out(self.buffer.tensors, batch.shared)
            watcher.guard(list(self.buffer.tensors.values()))
        for path, target in self.buffer.tensors.items():
            for name, tensor in zip(batch.names, batch.tensors, strict=True):
                if aliasing.overwrites_later_rows(target, tensor, batch.dim):
                    raise ValueError(f"out{path} overlaps other rows of {name}, which it would overwrite; pass a clone")
                self._in_place |= aliasing.overlap(target, tensor)

    def compute(self, start: int, stop: int) -> Any:
        chunk = self.batch.cut(start, stop)
        call = functools.partial(self.batch.call_on, range(start, stop), self.fn, chunk)
        return self.watched(call, chunk, stop - start)

    def keep(self, start: int, stop: int, result: Any) -> None:
        chunk = Nest(result)
        layout = self.layout or Layout(chunk, self.batch.dims)
        layout.check(chunk, stop - start)
        try:
            offset = self.make_room(chunk, layout, start, stop)
        except torch.cuda.OutOfMemoryError as error:
            self.no_retry = str(error)
            raise
        self.layout = layout
        values = self.buffer.apart(chunk)
        if self._in_place:
            self.no_retry = "some of them may already be updated in place; pass a smaller chunk_size"
        else:
            self.trimmer.output_bytes += sum(value.nbytes for value in values.values())
        for path, value in values.items():
            self.buffer.tensors[path].narrow(self.batch.dim, offset, stop - start).copy_(value)

    def make_room(self, chunk: Nest, layout: Layout, start: int, stop: int) -> int:
        """See to it that `buffer` has a place for these rows, and return where that begins."""
        if self.layout is None:
            self.sizer.reserve(self.buffer.prepare(chunk, layout.shapes(self.batch.rows), self.batch.home))
        return start

    def result(self) -> Any:
        return self.buffer.value
