"""`chunked_backward`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leakcb.chunking.batch import Batch, checked_dim, checked_kwargs
from leakcb.chunking.checks.watching import Watcher
from leakcb.chunking.loop import Job, add_note, run
from leakcb.chunking.modules import named_module, with_fields
from leakcb.chunking.sizing import Sizer
from leakcb.chunking.upstream import Upstream

# Weights are counted over this many elements at a time, as counting a whole batch takes memory of its own.
_WINDOW_ELEMENTS = 1 << 20
# The shares may miss 1 by this much, since a weight may be summed in half precision.
_SHARE_TOLERANCE = 1e-2


def chunked_backward(
    loss_fn: Callable[..., Tensor],
    *inputs: Any,
    chunk_size: int | None = None,
    weight: Callable[..., Tensor | float] | None = None,
    module: nn.Module | None = None,
    backward: Callable[[Tensor], object] | None = None,
    max_memory: int | str | None = None,
    dim: int = 0,
    kwargs: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> Tensor:
    """Do what `loss_fn(*inputs, **kwargs).backward()` does, a chunk of rows at a time. Return the detached loss.

    Gradients are added to `.grad` as usual. Arguments not listed here are those of `chunked_apply`.

    Args:
        loss_fn: Runs the model on a chunk and returns its mean loss. Rows must not depend on each other.
        weight: `weight(*chunk)` is the count that the mean is over, such as the labels that are not padding.
            By default, the rows. Chunks of weight zero are skipped.
        module: The DDP model, whose gradients are then reduced once, with the last chunk.
        backward: Called on each chunk's weighted loss in place of `loss.backward()`, such as `fabric.backward`
            or `lambda loss: scaler.scale(loss).backward()`.
    """
    module = named_module(loss_fn, module)
    for name, value in (("weight", weight), ("backward", backward)):
        if value is not None and not callable(value):
            raise TypeError(f"{name} is a {type(value).__name__}; pass a function")
    if not torch.is_grad_enabled():
        raise RuntimeError("gradients are off; call chunked_backward outside no_grad and inference_mode")
    sizer = Sizer(chunk_size, max_memory)
    batch = Batch(inputs, checked_kwargs(kwargs), [checked_dim(dim)], device)
    watcher = Watcher(module, loss_fn, *batch.others())
    if hasattr(module, "no_sync") and module not in watcher.wrappers:
        watcher.wrappers.append(module)  # type: ignore[arg-type]
    weights = _Weights(batch, weight, chunk_size)
    job = _Backward(with_fields(loss_fn, inputs), batch, sizer, watcher, weights, backward or Tensor.backward)
    run(job, progress)
    return job.result()


class _Weights:
    """Each chunk's share of the mean."""

    def __init__(self, batch: Batch, weight: Callable[..., Tensor | float] | None, chunk_size: int | None) -> None:
        self._batch, self._weight = batch, weight
        self.total, self._last_window = float(batch.rows), (0, batch.rows)
        if weight is not None:
            row_elements = max(1, max(tensor.numel() for tensor in batch.tensors) // max(1, batch.rows))
            step = chunk_size or max(1, _WINDOW_ELEMENTS // row_elements)
            self.total = 0.0
            for start in range(0, batch.rows, step):
                window = (start, min(start + step, batch.rows))
                if count := self.count(*window):
                    self.total += count
                    self._last_window = window

    def count(self, start: int, stop: int) -> float:
        if self._weight is None:
            return stop - start
        with torch.no_grad():
            count = self._weight(*self._batch.inputs(self._batch.cut(start, stop)))
        if isinstance(count, Tensor) and count.numel() != 1:
            raise ValueError(f"weight returned a tensor of shape {tuple(count.shape)}; return its sum")
        if not 0 <= (number := float(count)) < math.inf:
            raise ValueError(f"weight returned {number}; return a count of 0 or more")
        return number

    def none_after(self, row: int) -> bool:
        start, stop = self._last_window
        return row >= stop or (row > start and not self.count(row, stop))


class _Backward(Job):
    """Runs each chunk's forward and backward, with its loss scaled by its share of the mean."""

    def __init__(
        self,
        fn: Callable[..., Any],
        batch: Batch,
        sizer: Sizer,
        watcher: Watcher,
        weights: _Weights,
        backward: Callable[[Tensor], object],
    ) -> None:
        super().__init__(fn, batch, sizer, watcher)
        self._weights, self._backward = weights, backward
        self._upstream = Upstream(batch)
        self._share = self._shares = 0.0
        self._loss = torch.zeros(())
        self._dtype = self._loss.dtype

    def begin(self, start: int, stop: int) -> bool:
        weights = self._weights
        # With nothing to average over, one chunk stands for the batch: it gives what the unsplit call would,
        # and the other DDP ranks are waiting for a backward.
        self._share = weights.count(start, stop) / weights.total if weights.total else float(start == 0)
        return self._share > 0  # The mean over a chunk without weight would be 0/0.

    def compute(self, start: int, stop: int) -> Tensor:
        last = not self._weights.total or self._weights.none_after(stop)
        with contextlib.ExitStack() as stack:
            for wrapper in [] if last else self.watcher.wrappers:
                stack.enter_context(wrapper.no_sync())
            self.watcher.on_wrapper = None if last else lambda wrapper: stack.enter_context(wrapper.no_sync())
            with self._upstream.arguments(start, stop, last) as (chunk, shared):
                loss = self.watched(lambda: self.batch.call(self.fn, chunk, shared), chunk, stop - start)
            del chunk[:], shared[:]  # Backward can then free what only it still needs.
            if not isinstance(loss, Tensor):
                raise TypeError(f"loss_fn returned a {type(loss).__name__}; return the mean loss as a tensor")
            if loss.numel() != 1:
                raise ValueError(f"loss_fn returned a tensor of shape {tuple(loss.shape)}; return its mean")
            self.no_retry = "their backward has begun to add to the gradients; zero those and pass a smaller chunk_size"
            # The caller's autocast is meant for the forward alone.
            for kind in {device.type for device in (loss.device, *self.devices)}:
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            try:
                self._backward(loss * self._share)
            except RuntimeError as error:
                if "through the graph a second time" in str(error):
                    add_note(error, "leakcb: pass a tensor that was computed outside loss_fn as an input or in kwargs")
                raise
            if last:
                self._upstream.finish()
        return loss.detach()

    def keep(self, start: int, stop: int, result: Tensor) -> None:
        self._dtype = result.dtype
        self._loss = self._loss + result.to(torch.promote_types(result.dtype, torch.float32)) * self._share
        self._shares += self._share

    def result(self) -> Tensor:
        if not math.isclose(self._shares, 1, rel_tol=_SHARE_TOLERANCE):
            raise ValueError(
                f"the chunks' weights add up to {self._shares:.3g} times the batch's, so the gradients are wrong; "
                "weight must return a count or a sum over the chunk's rows"
            )
        return self._loss.to(self._dtype)
