"""Lets every chunk run its own backward although the inputs have a graph, which can be walked only once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.lineage import Lineage

_Arguments = tuple[list[Tensor], list[Tensor]]


class Upstream:
    """Gathers the chunks' gradients for the inputs, and sends them on within the last chunk's backward.

    That cannot wait until afterwards: DDP must have the whole gradient of a weight that both sides use when it reduces.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._sources = [*batch.tensors, *batch.shared]
        #: The gradient so far of each tensor that needs one, by its index among the sources.
        self.sums = {
            index: torch.zeros_like(tensor)
            for index, tensor in enumerate(self._sources)
            if tensor.grad_fn or (tensor.requires_grad and self.is_split(index))
        }
        #: The indices of those that some chunk has given a gradient.
        self.reached: set[int] = set()
        self.in_forward = False
        self._lineage = Lineage(self._sources, batch.all_names(), len(self._sources))

    def is_split(self, index: int) -> bool:
        return index < len(self.batch.tensors)

    def arguments(self, rows: range, last: bool) -> contextlib.AbstractContextManager[_Arguments]:
        """A chunk's split tensors and its shared ones, for a call of the function in this block."""
        if self.sums or self._lineage.has_paths:
            return self._gathering(rows, last)
        return contextlib.nullcontext((self.batch.cut(rows), self.batch.shared))

    @contextlib.contextmanager
    def _gathering(self, rows: range, last: bool) -> Iterator[_Arguments]:
        tensors = [*self.batch.cut(rows), *self.batch.shared]
        if self.sums:
            sources = [self._sources[index] for index in self.sums]
            if not last:
                sources = [source.detach().requires_grad_() for source in sources]
            for index, tensor in zip(self.sums, _GatherGradients.apply(self, rows, last, *sources), strict=True):
                tensors[index] = tensor
        with self._lineage.guarding(tensors) as tensors:
            self.in_forward = True
            try:
                yield tensors[: len(self.batch.tensors)], tensors[len(self.batch.tensors) :]
            finally:
                self.in_forward = False

    def finish(self) -> None:
        """Send on what is left if the last chunk used none of the inputs."""
        if reached := [index for index in self.sums if index in self.reached]:
            torch.autograd.backward([self._sources[i] for i in reached], [self.sums.pop(i) for i in reached])


class _GatherGradients(torch.autograd.Function):
    """Adds a chunk's gradients to the sums in its backward, and passes the sums on in the last chunk's."""

    @staticmethod
    def forward(ctx: Any, upstream: Upstream, rows: range, last: bool, *sources: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.upstream = upstream
        ctx.last = last
        ctx.window = (upstream.batch.dim, rows.start, len(rows))
        # The views are cloned, since autograd forbids in-place work on a view made in here.
        return tuple(
            source.narrow(*ctx.window).clone() if upstream.is_split(index) else source.detach()
            for index, source in zip(upstream.sums, sources, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        upstream: Upstream = ctx.upstream
        if upstream.in_forward:
            raise RuntimeError(
                "loss_fn differentiates through the graph that made its inputs, which a chunk does not have; "
                "compute those inputs inside loss_fn"
            )
        for (index, total), grad in zip(upstream.sums.items(), grads, strict=True):
            if grad is not None:
                part = total.narrow(*ctx.window) if upstream.is_split(index) else total
                part.add_(grad)
                upstream.reached.add(index)
        sent = [
            upstream.sums.pop(index) if ctx.last and index in upstream.reached else None for index in [*upstream.sums]
        ]
        return None, None, None, *sent
