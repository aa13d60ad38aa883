"""`chunked_apply` over rows, without gradients."""

from __future__ import annotations

from typing import Any

import torch

from leakcb.chunking.checks import aliasing
from leakcb.chunking.checks.rows import RowCheck
from leakcb.chunking.loop import RowJob
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout


class Fill(RowJob):
    """Copies each chunk's output into its place in one buffer."""

    layout: Layout | None = None
    _in_place = False

    def __post_init__(self) -> None:
        super().__post_init__()
        batch = self.batch
        aliasing.check_out(self.buffer.tensors, batch.shared)
        for path, target in self.buffer.tensors.items():
            for name, tensor in zip(batch.names, batch.tensors, strict=True):
                if aliasing.overwrites_later_rows(target, tensor, batch.dim):
                    raise ValueError(f"out{path} overlaps other rows of {name}, which it would overwrite; pass a clone")
                self._in_place |= aliasing.overlap(target, tensor)

    def check(self) -> None:
        if self.needs_trials():
            # An earlier call's check does not cover this one if the function could read from `out`.
            out = self.buffer.given
            RowCheck(self).run(afresh=bool(out) and aliasing.any_overlap(self.callee.known_tensors(), out))

    def compute(self, rows: range) -> Any:
        return self.batch.call(self.callee.fn, self.batch.cut(rows), rows)

    def keep(self, rows: range, result: Any) -> None:
        chunk = Nest(result)
        layout = self.layout or Layout(chunk, self.batch.dims)
        layout.check(chunk, len(rows))
        try:
            offset = self.make_room(chunk, layout, rows)
        except torch.cuda.OutOfMemoryError as error:
            self.no_retry = str(error)
            raise
        self.layout = layout
        values = self.buffer.apart(chunk)
        self.buffer.check_values(values)
        if self._in_place:
            self.no_retry = "some of them may already be updated in place; pass a smaller chunk_size"
        for path, value in values.items():
            self.buffer.tensors[path].narrow(self.batch.dim, offset, len(rows)).copy_(value)
            self.trimmer.output_bytes += 0 if self._in_place else value.nbytes

    def make_room(self, chunk: Nest, layout: Layout, piece: range) -> int:
        """See to it that `buffer` has a place for these rows, and return where that begins."""
        if self.layout is None:
            self.sizer.reserve(self.buffer.prepare(chunk, layout.shapes(self.batch.rows), self.batch.home))
        return piece.start
