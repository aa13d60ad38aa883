"""`chunked_apply` over rows, without gradients."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.callee import Callee
from leakcb.chunking.checks import aliasing
from leakcb.chunking.checks.rows import RowComparison
from leakcb.chunking.checks.verify import Verifier
from leakcb.chunking.loop import RowJob
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Buffer, Layout
from leakcb.chunking.sizing import Sizer


class Fill(RowJob):
    """Copies each chunk's output into its place in one buffer."""

    def __init__(self, callee: Callee, batch: Batch, sizer: Sizer, out: Any, verify: bool) -> None:
        super().__init__(callee, batch, sizer)
        self.buffer = Buffer(out)
        self.layout: Layout | None = None
        self._verify = verify
        self._in_place = False
        aliasing.check_out(self.buffer.tensors, batch.shared)
        for path, target in self.buffer.tensors.items():
            for name, tensor in zip(batch.names, batch.tensors, strict=True):
                if aliasing.overwrites_later_rows(target, tensor, batch.dim):
                    raise ValueError(f"out{path} overlaps other rows of {name}, which it would overwrite; pass a clone")
                self._in_place |= aliasing.overlap(target, tensor)

    def check(self) -> None:
        batch = self.batch
        # Even without `verify`, only trials can tell which lists to split.
        if not self._verify and not (batch.columns and batch.tensors and not batch.is_loaded):
            return
        out = list(self.buffer.tensors.values()) if self.buffer.is_given else []
        comparison = RowComparison(functools.partial(self.buffer.check_values, is_sample=True))
        # A loop that writes to `out` can be trusted from call to call, unless the function could read from there.
        verifier = Verifier(self.callee, batch, self.sizer, comparison, out)
        verifier.verdict(strict=self._verify, afresh=reaches(self.callee, out))

    def compute(self, rows: range) -> Any:
        return self.batch.call(self.callee.fn, self.batch.cut(rows.start, rows.stop), rows)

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

    def result(self) -> Any:
        return self.buffer.value


def reaches(callee: Callee, out: list[Tensor]) -> bool:
    """Whether the function refers to some of the memory of `out`."""
    if not out:
        return False
    tensors = (*callee.references.tensors, *callee.parameters(), *callee.buffers())
    real = [tensor for tensor in tensors if not (isinstance(tensor, Tensor) and torch.nn.parameter.is_lazy(tensor))]
    return any(aliasing.overlap(tensor, target) for tensor in real for target in out)
