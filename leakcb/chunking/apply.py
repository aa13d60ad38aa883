"""`chunked_apply`, and its path without gradients."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from leakcb.chunking.batch import Batch
from leakcb.chunking.loop import Job, run
from leakcb.chunking.modules import evaluating, modules_behind, named_module, warn_of_batch_norm
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout, check_overlap, shares_storage
from leakcb.chunking.recompute import Recompute
from leakcb.chunking.sizing import Sizer
from leakcb.model.sizes import MIB, format_bytes
from leakcb.probes.limits import host_available_bytes

# Reading the free memory costs more than a small output could, so only a larger one is checked against it.
_CHECKED_OUTPUT_BYTES = 64 * MIB


def chunked_apply(
    fn: Callable[..., Any],
    *inputs: Any,
    chunk_size: int | None = None,
    max_memory: int | str | None = None,
    dim: int = 0,
    out: Any = None,
    grad: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    module: nn.Module | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> Any:
    """Return `fn(*inputs, **kwargs)`, computed a chunk of rows at a time. Rows must not depend on each other.

    When memory runs out, the chunk is halved and tried again; finished chunks are kept.

    Args:
        fn: Returns tensors that have the batch dimension, nested in any way. If it is a module or a module's
            method, that module runs in eval mode and then gets its modes back.
        inputs: Every tensor in these, however nested, is split. Anything else reaches each chunk as it is.
        chunk_size: Rows a chunk. By default it is found by measuring small chunks.
        max_memory: What a chunk may take beyond the inputs and the output, in bytes or like "512MiB".
            By default, the free memory. With this, `chunk_size` is an upper bound.
        dim: The batch dimension of every input and output.
        out: Where to write, nested like the output; it is returned. May be an input, or memory-mapped.
        grad: Make the result differentiable, by recomputing each chunk in backward. Leaves modes alone.
        kwargs: `fn`'s keyword arguments. Tensors in here are not split.
        module: The module to put in eval mode, when `fn` is a function that calls it.
        device: Run each chunk there, and gather the output where the first input is. Does not move `fn`.
        progress: Show a progress bar.
    """
    module = named_module(fn, module)
    if grad and out is not None:
        raise ValueError("out cannot be used with grad=True, since backward needs the inputs unchanged; drop one")
    sizer = Sizer(chunk_size, max_memory)
    recompute = grad and torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        if not recompute:
            stack.enter_context(torch.no_grad())
        if module is not None and not grad:
            stack.enter_context(evaluating(module))
        batch = Batch(inputs, kwargs, dim, device)
        modules = modules_behind(fn, module, *inputs, *(kwargs or {}).values())
        if sizer.next_rows(batch.rows) < batch.rows:
            warn_of_batch_norm(modules)
        job = Recompute(fn, batch, sizer, modules) if recompute else _Fill(fn, batch, sizer, modules, out)
        run(job, progress)
        return job.result()


class _Fill(Job):
    """Copies each chunk's output into its place in one buffer."""

    def __init__(self, fn: Callable[..., Any], batch: Batch, sizer: Sizer, modules: list[nn.Module], out: Any) -> None:
        super().__init__(fn, batch, sizer, modules)
        self._out = out
        self._targets = Nest(out)
        self._layout: Layout | None = None
        if out is not None and not self._targets.tensors:
            raise TypeError(f"out is a {type(out).__name__} with no tensor; wrap an array in torch.from_numpy")
        check_overlap(self._targets, batch)

    def compute(self, start: int, stop: int) -> Any:
        return self.batch.call(self.fn, self.batch.cut(start, stop))

    def keep(self, start: int, stop: int, result: Any) -> None:
        chunk = Nest(result)
        if self._layout is None:
            layout = Layout(chunk, stop - start, self.batch)
            if self._out is None:
                self._allocate(chunk, layout)
            layout.check_out(self._targets)
            self._layout = layout
        self._layout.check(chunk, stop - start)
        targets = self._targets.tensors
        # A view of `out` could be overwritten before it is read, as when two inputs swap places.
        values = {
            path: value.clone() if any(shares_storage(value, target) for target in targets.values()) else value
            for path, value in chunk.tensors.items()
        }
        if any(shares_storage(target, tensor) for target in targets.values() for tensor in self.batch.tensors):
            self.no_retry = "some of them may already be updated in place; pass a smaller chunk_size"
        else:
            self.trimmer.output_bytes += sum(value.nbytes for value in values.values())
        for path, value in values.items():
            targets[path].narrow(self.batch.dim, start, stop - start).copy_(value)

    def result(self) -> Any:
        return self._out

    def _allocate(self, first: Nest, layout: Layout) -> None:
        home = None if self.batch.device is None else self.batch.tensors[0].device
        wanted = [(layout.shapes[path], like.dtype, home or like.device) for path, like in first.tensors.items()]
        sizes = [(math.prod(shape) * dtype.itemsize, device.type) for shape, dtype, device in wanted]
        host_bytes = sum(size for size, kind in sizes if kind == "cpu")
        earlier, self.no_retry = (
            self.no_retry,
            f"the whole output, {format_bytes(sum(size for size, _ in sizes))}, does not fit; pass a memory-mapped "
            "tensor as out, or keep the inputs on the host and pass device",
        )
        # Linux would grant the allocation, and kill the process once the rows are written.
        if host_bytes > _CHECKED_OUTPUT_BYTES and host_bytes > (available := host_available_bytes()):
            raise MemoryError(f"{format_bytes(available)} of host memory is available")
        with torch.inference_mode(False):  # Autograd would reject an inference tensor later.
            self._out = first.rebuild(torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in wanted)
        self._targets = Nest(self._out)
        self.sizer.reserve(host_bytes)
        self.no_retry = earlier
