"""`chunked_apply` with gradients: keeps each chunk's output, and recomputes the rest in backward."""

from __future__ import annotations

import collections
import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.lineage import Lineage
from leakcb.chunking.checks.refusal import Refusal
from leakcb.chunking.checks.rows import RowCheck
from leakcb.chunking.checks.state import RandomState
from leakcb.chunking.loop import RowJob
from leakcb.chunking.modules import bypassing
from leakcb.chunking.nesting import Nest, is_dense
from leakcb.chunking.outputs import Layout
from leakcb.support import torch_private

# A fingerprint has about this many of an output's elements, beside the sum of all.
_SAMPLED_ELEMENTS = 61


class Recompute(RowJob):
    """Uses `split` and `cat`: with `narrow` and `copy_`, each chunk's backward would handle a whole-batch tensor."""

    keeps_all = True

    def __post_init__(self) -> None:
        super().__post_init__()
        batch = self.batch
        self.lineage = Lineage([*batch.tensors, *batch.shared], batch.all_names(), len(batch.tensors))
        #: Whether the function may draw from generators that `checkpoint` does not rewind.
        self.has_other_noise = True
        #: The inputs of the chunks to come, which are split off all at once.
        self._ahead: collections.deque[tuple[Tensor, ...]] = collections.deque()
        self._outputs: list[Nest] = []
        self._layout: Layout | None = None

    def check(self) -> None:
        if self.needs_trials():
            draws_nothing = RowCheck(self).run().value
            self.has_other_noise = not draws_nothing or bool(self.callee.references.generators)

    def compute(self, rows: range) -> Any:
        batch = self.batch
        dim = batch.dim
        if not batch.tensors:
            self._ahead = collections.deque([()])
        elif not self._ahead or self._ahead[0][0].size(dim) != len(rows):
            pieces = (rest.split(max(1, len(rows)), dim) for rest in batch.cut(range(rows.start, batch.rows)))
            self._ahead = collections.deque(zip(*pieces, strict=True))
        # checkpoint replays the random state only of the devices that its arguments are on.
        markers = [torch.empty(0, device=device) for device in self.callee.devices]
        # A recomputation runs to its end, so that its result can be compared with the first.
        with set_checkpoint_early_stop(not self.verify), self.callee.finding_wrappers():
            return checkpoint(_Replay(self, rows), *self._ahead[0], *markers, use_reentrant=False)

    def keep(self, rows: range, result: Any) -> None:
        chunk = Nest(result)
        self._layout = self._layout or Layout(chunk, self.batch.dims)
        self._layout.check(chunk, len(rows))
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

    def __init__(self, job: Recompute, rows: range) -> None:
        # The job is not kept, or the graph would keep the chunks' outputs alive through it.
        self._callee = job.callee
        self._batch = job.batch
        self._lineage = job.lineage
        self._trimmer = job.trimmer
        self._verify = job.verify
        self._rows = rows
        self._random_state = RandomState(job.callee.references.generators) if job.has_other_noise else None
        self._has_run = False
        #: The write count of each tensor in kwargs that the function itself does not write, by index.
        self._writes: dict[int, int | None] = {}
        self._fingerprints: list[Tensor] = []

    def __call__(self, *tensors: Tensor) -> Any:
        batch = self._batch
        callee = self._callee
        is_first = not self._has_run
        self._has_run = True
        if not is_first:
            self._trimmer.between_chunks()
            self._check_kwargs()
        before = list(map(torch_private.write_count, batch.shared))
        # The inputs are copied, so that a function that works in place finds them unchanged when it runs again.
        copies = [tensor.to(batch.device or tensor.device, copy=True) for tensor in tensors[: len(batch.tensors)]]
        with contextlib.ExitStack() as stack:
            # DDP sees one forward, however many chunks and recomputations this rank has.
            if callee.wrappers and not (is_first and self._rows.start == 0):
                stack.enter_context(bypassing(callee.wrappers))
            if not is_first and self._random_state:
                stack.callback(RandomState(callee.references.generators).restore)
                self._random_state.restore()
            arguments = stack.enter_context(self._lineage.guarding([*copies, *batch.shared]))
            result = batch.call(callee.fn, arguments[: len(copies)], self._rows, arguments[len(copies) :])
        outputs = [tensor for tensor in Nest(result).tensors.values() if self._verify and _has_fingerprint(tensor)]
        if is_first:
            after = map(torch_private.write_count, batch.shared)
            self._writes = {index: count for index, count in enumerate(after) if count == before[index]}
            self._fingerprints = list(map(_fingerprint, outputs))
        # A function that takes a derivative is recomputed before it first returns, and has no fingerprints then.
        elif not all(map(_matches, outputs, self._fingerprints)):
            raise Refusal(
                "the function gave another result when backward recomputed it, so the gradients would not be "
                "those of the result. It may draw from a generator that it makes itself, or read a tensor, a "
                "weight or a mode that has changed since. Pass noise as an input and change things only after "
                "backward, or pass verify=False to accept that."
            )
        return result

    def _check_kwargs(self) -> None:
        batch = self._batch
        for index, count in self._writes.items():
            if torch_private.write_count(batch.shared[index]) != count:
                raise RuntimeError(
                    f"{batch.all_names()[len(batch.tensors) + index]} was modified by an inplace operation between "
                    "chunked_apply and backward, which recomputes with it; change it after backward, or pass a clone"
                )


def _matches(output: Tensor, fingerprint: Tensor) -> bool:
    before = fingerprint.cpu().nan_to_num(0, 0, 0)
    now = _fingerprint(output).cpu().nan_to_num(0, 0, 0)
    if before.shape != now.shape:
        return False
    tolerance = rounding.tolerance([output.dtype], [output.device])
    change = before - now
    # The last entry is the output's norm, which is the scale of its sum. The others have their own norm.
    totals_agree = change[-2:].abs().max() <= tolerance * before[-1].abs()
    return bool(totals_agree and change[:-2].norm() <= tolerance * before[:-2].norm())


def _has_fingerprint(tensor: Tensor) -> bool:
    return tensor.requires_grad and is_dense(tensor) and not tensor.is_meta and tensor.numel() > 0


def _fingerprint(output: Tensor) -> Tensor:
    """A few of the elements, the sum and the norm. The output itself may be changed or freed before backward."""
    flat = output.detach().flatten().to(torch.promote_types(output.dtype, torch.float32))
    sample = flat[:: 1 + len(flat) // _SAMPLED_ELEMENTS]
    return torch.cat([sample, flat.sum(0, keepdim=True), torch.linalg.vector_norm(flat, keepdim=True)])
