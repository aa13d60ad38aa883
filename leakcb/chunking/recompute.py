"""`chunked_apply` with gradients: keeps each chunk's output, and recomputes the rest in backward."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.lineage import Lineage
from leakcb.chunking.checks.warn import warn
from leakcb.chunking.checks.watching import Watcher
from leakcb.chunking.loop import Job
from leakcb.chunking.modules import bypassing
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout
from leakcb.chunking.sizing import Sizer
from leakcb.support import torch_private

# A fingerprint has about this many of an output's elements, beside the sum of all.
_SAMPLED_ELEMENTS = 61


class Recompute(Job):
    """Uses `split` and `cat`: with `narrow` and `copy_`, each chunk's backward would handle a whole-batch tensor."""

    keeps_all = True

    def __init__(self, fn: Callable[..., Any], batch: Batch, sizer: Sizer, watcher: Watcher) -> None:
        super().__init__(fn, batch, sizer, watcher)
        self.lineage = Lineage([*batch.tensors, *batch.shared], batch.all_names(), len(batch.tensors))
        self._ahead: collections.deque[tuple[Tensor, ...]] = collections.deque()
        self._outputs: list[Nest] = []
        self._layout: Layout | None = None

    def compute(self, start: int, stop: int) -> Any:
        batch, dim = self.batch, self.batch.dim
        if not self._ahead or self._ahead[0][0].size(dim) != stop - start:
            pieces = (rest.split(max(1, stop - start), dim) for rest in batch.cut(start, batch.rows))
            self._ahead = collections.deque(zip(*pieces, strict=True))
        # checkpoint replays the random state only of the devices that its arguments are on.
        markers = [torch.empty(0, device=device) for device in self.devices]
        # A recomputation runs to its end, so that its result can be compared with the first.
        with set_checkpoint_early_stop(False):
            return checkpoint(_Replay(self, start, stop), *self._ahead[0], *markers, use_reentrant=False)

    def keep(self, start: int, stop: int, result: Any) -> None:
        chunk = Nest(result)
        self._layout = self._layout or Layout(chunk, self.batch.dims)
        self._layout.check(chunk, stop - start)
        if self.batch.device is not None:
            chunk = Nest(chunk.rebuild(tensor.to(self.batch.home) for tensor in chunk.tensors.values()))
        self._outputs.append(chunk)
        self.trimmer.output_bytes += sum(tensor.nbytes for tensor in chunk.tensors.values())
        self._ahead.popleft()

    def result(self) -> Any:
        first = self._outputs[0]
        return first.rebuild(
            torch.cat([chunk.tensors[path] for chunk in self._outputs], self.batch.dim) for path in first.tensors
        )


class _Replay:
    """One chunk's forward. Called again in backward, it must compute what it did the first time."""

    def __init__(self, job: Recompute, start: int, stop: int) -> None:
        self._fn, self._batch, self._lineage, self._trimmer = job.fn, job.batch, job.lineage, job.trimmer
        self._wrappers, self._is_first_chunk = job.watcher.wrappers, start == 0
        # The job is dropped with the first call, or the graph would keep the chunks' outputs alive through it.
        self._watched: Callable[..., Any] | None = functools.partial(job.watched, rows=stop - start)
        self._states = [(generator, generator.get_state()) for generator in job.watcher.references.generators]
        self._writes: dict[int, int | None] = {}
        self._fingerprints: list[Tensor] | None = None

    def __call__(self, *tensors: Tensor) -> Any:
        batch, watched, self._watched = self._batch, self._watched, None
        if watched is None:
            self._trimmer.between_chunks()
            self._check_kwargs()
        before = list(map(torch_private.write_count, batch.shared))
        # The inputs are copied, so that a function that works in place finds them unchanged when it runs again.
        copies = [tensor.to(batch.device or tensor.device, copy=True) for tensor in tensors[: len(batch.tensors)]]
        with contextlib.ExitStack() as stack:
            # DDP sees one forward, however many chunks and recomputations this rank has.
            stack.enter_context(bypassing([] if watched and self._is_first_chunk else self._wrappers))
            arguments = stack.enter_context(self._lineage.guarding([*copies, *batch.shared]))
            chunk = arguments[: len(copies)]
            call = functools.partial(batch.call, self._fn, chunk, arguments[len(copies) :])
            if watched is None:
                stack.enter_context(self._earlier_random_state())
            result = call() if watched is None else watched(call, chunk)
        outputs = [tensor for tensor in Nest(result).tensors.values() if _has_fingerprint(tensor)]
        if watched is not None:
            after = map(torch_private.write_count, batch.shared)
            self._writes = {index: count for index, count in enumerate(after) if count == before[index]}
            self._fingerprints = list(map(_fingerprint, outputs))
        elif self._fingerprints is not None:  # A function that takes a derivative is recomputed before it returns.
            self._compare(outputs, self._fingerprints)
        return result

    def _check_kwargs(self) -> None:
        batch = self._batch
        for index, count in self._writes.items():
            if torch_private.write_count(batch.shared[index]) != count:
                raise RuntimeError(
                    f"{batch.all_names()[len(batch.tensors) + index]} was modified by an inplace operation between "
                    "chunked_apply and backward, which recomputes with it; change it after backward, or pass a clone"
                )

    def _compare(self, outputs: list[Tensor], fingerprints: list[Tensor]) -> None:
        for output, first in zip(outputs, fingerprints, strict=False):
            second, tolerance = _fingerprint(output), rounding.tolerance([output.dtype], [output.device])
            # The last entry is the output's norm, which is the scale of its sum. The others have their own norm.
            if first.shape != second.shape or (
                ((first - second)[-2:].abs().max() > tolerance * first[-1].abs())
                | ((first - second)[:-2].norm() > tolerance * first[:-2].norm())
            ):
                warn(
                    "the function gave another result when backward recomputed it, so the gradients are not those of "
                    "the result. It may draw from NumPy's or Python's random numbers, or read a tensor, a weight or a "
                    "mode that has changed since. Pass noise as an input, and change things only after backward."
                )
                return

    @contextlib.contextmanager
    def _earlier_random_state(self) -> Iterator[None]:
        """Rewind the user's own generators, as checkpoint rewinds torch's."""
        with contextlib.ExitStack() as undo:
            for generator, state in self._states:
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield


def _has_fingerprint(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.requires_grad and is_dense and not tensor.is_meta and tensor.numel() > 0


def _fingerprint(output: Tensor) -> Tensor:
    """A few of the elements, the sum and the norm. The output itself may be changed or freed before backward."""
    flat = output.detach().flatten().to(torch.promote_types(output.dtype, torch.float32)).nan_to_num(0, 0, 0)
    sample = flat[:: 1 + len(flat) // _SAMPLED_ELEMENTS]
    return torch.cat([sample, flat.sum()[None], flat.norm()[None]])
