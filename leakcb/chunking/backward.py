"""`chunked_backward`: checks the arguments, and picks the way to weigh the chunks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leakcb.chunking.batch import Batch, checked_dim, checked_kwargs
from leakcb.chunking.callee import Callee
from leakcb.chunking.losses.jobs import BackwardJob, PlannedBackward, WeightedBackward
from leakcb.chunking.modules import named_module, with_fields
from leakcb.chunking.sizing import Sizer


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
    verify: bool = True,
) -> Tensor:
    """Do what `loss_fn(*inputs, **kwargs).backward()` does, a chunk of rows at a time. Return the detached loss.

    Gradients are added to `.grad` as usual. If the split would change them, `ValueError` is raised before any is
    added. To find that out, `loss_fn` gets a few more calls. Arguments not listed here are those of `chunked_apply`.

    Args:
        loss_fn: Runs the model on a chunk and returns its loss: a mean or a sum over rows or labels, or several of
            those and a weight penalty added up.
        weight: `weight(*chunk)` is the count that the mean is over. By default it is read from the loss's own calls.
            Chunks of weight zero are skipped.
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
    callee = Callee(with_fields(loss_fn, inputs), module, batch)
    if hasattr(module, "no_sync") and module not in callee.wrappers:
        callee.wrappers.append(module)
    backward = backward or Tensor.backward
    job: BackwardJob
    if weight is None:
        job = PlannedBackward(callee, batch, sizer, verify, backward=backward)
    else:
        job = WeightedBackward(callee, batch, sizer, verify, backward=backward, weight=weight)
    return job.run(progress)  # type: ignore[no-any-return]
