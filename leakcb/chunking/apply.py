"""`chunked_apply`: checks the arguments, and picks the way to split."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from leakcb.chunking.batch import Batch, checked_dim, checked_kwargs
from leakcb.chunking.callee import Callee
from leakcb.chunking.fill import Fill
from leakcb.chunking.loader import apply_to_loader
from leakcb.chunking.modules import evaluating, named_module, with_fields
from leakcb.chunking.recompute import Recompute
from leakcb.chunking.sizing import Sizer
from leakcb.chunking.tiles.grid import checked_tiling
from leakcb.chunking.tiles.tiling import Tiling


def chunked_apply(
    fn: Callable[..., Any],
    *inputs: Any,
    chunk_size: int | Sequence[int] | None = None,
    max_memory: int | str | None = None,
    dim: int | Sequence[int] = 0,
    out: Any = None,
    grad: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    module: nn.Module | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    overlap: int | Sequence[int] | None = None,
    verify: bool = True,
) -> Any:
    """Return `fn(*inputs, **kwargs)`, computed a chunk of rows or a tile at a time.

    If the split would change the result, `ValueError` is raised before anything is written. To find that out, `fn`
    gets a few more calls. When memory runs out, the chunk is halved and tried again; finished chunks are kept.

    Args:
        fn: Returns tensors that have the split dimensions, nested in any way. If it is a module or a module's
            method, that module runs in eval mode and then gets its modes back.
        inputs: Every tensor in these, however nested, is split, and so is a list with one entry a row. Anything
            else reaches each chunk as it is. Or one `DataLoader`, whose batches are given to `fn` in turn.
        chunk_size: Rows a chunk, or a tile's side without its overlap. By default it is found by measuring.
        max_memory: What a chunk may take beyond the inputs and the output, in bytes or like "512MiB".
            By default, the free memory. With this, `chunk_size` is an upper bound.
        dim: The batch dimension of every input and output, or the dimensions to tile, such as `(2, 3)`.
        out: Where to write, nested like the output; it is returned. May be an input, or memory-mapped.
        grad: Make the result differentiable, by recomputing each chunk in backward. Leaves modes alone.
        kwargs: `fn`'s keyword arguments. Tensors in here are not split.
        module: The module to put in eval mode, when `fn` is a function that calls it.
        device: Run each chunk there, and gather the output where the first input is. Does not move `fn`.
        progress: Show a progress bar.
        overlap: The elements of context that a tile gets on every inner side, and that are then cut off. By
            default it is measured.
        verify: False accepts a result that depends on the split.
    """
    module = named_module(fn, module)
    kwargs = checked_kwargs(kwargs)
    from_loader = len(inputs) == 1 and isinstance(inputs[0], DataLoader)
    tiled = isinstance(dim, tuple | list) or overlap not in (None, 0)
    _check_combination(grad=grad, has_out=out is not None, from_loader=from_loader, tiled=tiled)
    recompute = grad and torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        if not recompute:
            stack.enter_context(torch.no_grad())
        if module is not None and not grad:
            stack.enter_context(evaluating(module))
        if tiled:
            dims, overlaps, sides = checked_tiling(dim, overlap, chunk_size)
            batch = Batch(inputs, kwargs, dims, device, tiled=True)
            callee = Callee(with_fields(fn, inputs), module, batch)
            sizer = Sizer(sides and max(sides), max_memory)
            return Tiling(callee, batch, sizer, verify, out, sides=sides, overlaps=overlaps).run(progress)
        dims = [checked_dim(dim)]
        if from_loader:
            # The loader's batch size is the user's choice, so a batch stays whole unless there is a reason.
            sizer = Sizer(sys.maxsize if chunk_size is None else chunk_size, max_memory)
            return apply_to_loader(
                fn,
                inputs[0],
                sizer=sizer,
                dims=dims,
                out=out,
                kwargs=kwargs,
                module=module,
                device=device,
                progress=progress,
                verify=verify,
            )
        sizer = Sizer(chunk_size, max_memory)
        batch = Batch(inputs, kwargs, dims, device)
        callee = Callee(with_fields(fn, inputs), module, batch)
        job = Recompute if recompute else Fill
        return job(callee, batch, sizer, verify, out).run(progress)


def _check_combination(*, grad: bool, has_out: bool, from_loader: bool, tiled: bool) -> None:
    if grad and has_out:
        raise ValueError("out cannot be used with grad=True, since backward needs the inputs unchanged; drop one")
    if grad and from_loader:
        raise ValueError("grad=True cannot be used with a DataLoader; call chunked_backward on each batch")
    if grad and tiled:
        raise ValueError("grad=True cannot be used with tiles; train on crops, or split along the batch dimension")
    if from_loader and tiled:
        raise ValueError(
            "a DataLoader's batches are split by rows; to tile them, write "
            "chunked_apply(lambda batch: chunked_apply(model, batch, dim=(2, 3)), loader)"
        )
