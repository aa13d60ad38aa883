"""`chunked_apply` with gradients: keeps each chunk's output, and recomputes the rest in backward."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from leakcb.chunking.batch import Batch
from leakcb.chunking.loop import Job
from leakcb.chunking.modules import bypassing
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout
from leakcb.chunking.sizing import Sizer


class Recompute(Job):
    """Uses `split` and `cat`: with `narrow` and `copy_`, each chunk's backward would handle a whole-batch tensor."""

    keeps_all = True

    def __init__(self, fn: Callable[..., Any], batch: Batch, sizer: Sizer, modules: list[nn.Module]) -> None:
        super().__init__(fn, batch, sizer, modules)
        self._ahead: collections.deque[tuple[Tensor, ...]] = collections.deque()
        self._outputs: list[Nest] = []
        self._layout: Layout | None = None

    def compute(self, start: int, stop: int) -> Any:
        batch, dim = self.batch, self.batch.dim
        if not self._ahead or self._ahead[0][0].size(dim) != stop - start:
            pieces = (rest.split(max(1, stop - start), dim) for rest in batch.cut(start, batch.rows))
            self._ahead = collections.deque(zip(*pieces, strict=True))
        # The closure must not refer to `self`, or the graph would keep the chunks' outputs alive through it.
        fn, wrappers, trimmer, calls = self.fn, self.wrappers, self.trimmer, itertools.count()

        def forward(*tensors: Tensor) -> Any:
            if recomputing := next(calls) > 0:
                trimmer.between_chunks()
            # The inputs are copied, so that a function that works in place finds them unchanged when it runs again.
            chunk = [tensor.to(batch.device or tensor.device, copy=True) for tensor in tensors[: len(batch.tensors)]]
            # DDP sees one forward, however many chunks and recomputations this rank has.
            with bypassing(wrappers if recomputing or start > 0 else []):
                return batch.call(fn, chunk)

        # checkpoint replays the random state only of the devices that its arguments are on.
        markers = [torch.empty(0, device=device) for device in self.devices]
        return checkpoint(forward, *self._ahead[0], *markers, use_reentrant=False)

    def keep(self, start: int, stop: int, result: Any) -> None:
        chunk = Nest(result)
        self._layout = self._layout or Layout(chunk, stop - start, self.batch)
        self._layout.check(chunk, stop - start)
        if self.batch.device is not None:
            chunk = Nest(chunk.rebuild(tensor.to(self.batch.tensors[0].device) for tensor in chunk.tensors.values()))
        self._outputs.append(chunk)
        self.trimmer.output_bytes += sum(tensor.nbytes for tensor in chunk.tensors.values())
        self._ahead.popleft()

    def result(self) -> Any:
        first = self._outputs[0]
        return first.rebuild(
            torch.cat([chunk.tensors[path] for chunk in self._outputs], self.batch.dim) for path in first.tensors
        )
