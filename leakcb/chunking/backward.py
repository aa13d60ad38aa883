"""`chunked_backward`."""

from __future__ import annotations

import bisect
import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leakcb.chunking.batch import Batch, checked_dim, checked_kwargs
from leakcb.chunking.callee import Callee, uncompiled
from leakcb.chunking.checks.tape import Tape
from leakcb.chunking.checks.verify import Verifier
from leakcb.chunking.loop import RowJob, add_note, run
from leakcb.chunking.losses.observing import checked_loss
from leakcb.chunking.losses.plan import LossComparison, Plan, TermKind
from leakcb.chunking.losses.shares import GivenShares, Shares
from leakcb.chunking.modules import named_module, with_fields
from leakcb.chunking.sizing import Sizer
from leakcb.chunking.upstream import Upstream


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
    job = _Backward(callee, batch, sizer, backward or Tensor.backward, verify, weight)
    run(job, batch.rows, progress)
    return job.result()


class _Backward(RowJob):
    """Runs each chunk's forward, and the backward of its share of the loss."""

    def __init__(
        self,
        callee: Callee,
        batch: Batch,
        sizer: Sizer,
        backward: Callable[[Tensor], object],
        verify: bool,
        weight: Callable[..., Tensor | float] | None,
    ) -> None:
        super().__init__(callee, batch, sizer)
        self._backward, self._verify = backward, verify
        self._upstream = Upstream(batch)
        self._given = None if weight is None else GivenShares(batch, weight)
        self._shares = Shares(batch, Plan())
        #: The current chunk's share. None if its terms must be scaled one by one, or the plan is still to be confirmed.
        self._share: float | None = 1.0
        #: Whether the plan is an earlier call's, and the first chunk has yet to show that it still fits.
        self._is_unconfirmed = False
        self._loss: Tensor | None = None
        self._dtype = torch.float32
        kinds = filter(torch.amp.is_autocast_available, {"cuda", *(device.type for device in callee.devices)})
        self._autocast_kinds = list(filter(torch.is_autocast_enabled, kinds))

    def next_piece(self) -> range | None:
        piece, stops = super().next_piece(), self._shares.stops
        if piece is None or not stops:
            return piece
        return range(piece.start, min(piece.stop, stops[bisect.bisect_right(stops, piece.start)]))

    def check(self) -> None:
        batch, given = self.batch, self._given
        if given is None:
            return self._plan()
        if self._verify or (batch.columns and batch.tensors):
            verifier = Verifier(self.callee, batch, self.sizer, LossComparison(given.count))
            verifier.verdict(*given.outline(), strict=self._verify)
        given.count_all(None if self.sizer.is_automatic else self.sizer.next_rows(batch.rows))

    def begin(self, rows: range) -> bool:
        if not self.is_checked:
            self._share = 1.0
        else:
            self._share = None if self._is_unconfirmed else (self._given or self._shares).of(rows)
        return self._share != 0  # The mean over a chunk without weight would be 0/0.

    def compute(self, rows: range) -> tuple[Tensor, float]:
        last = rows.stop == self.batch.rows or bool(self._given and self._given.none_after(rows.stop))
        random_state = torch.get_rng_state() if self._is_unconfirmed else None
        with contextlib.ExitStack() as stack:
            if scaled := self._forward(rows, last, stack):
                return self._propagate(*scaled, last, stack)
        # The function has changed in a way that its references do not show. No gradient has been added yet.
        torch.set_rng_state(random_state)  # type: ignore[arg-type]
        self._plan(afresh=True)
        self.begin(rows)
        return self.compute(rows)

    def keep(self, rows: range, result: tuple[Tensor, float]) -> None:
        loss, share = result
        if self._given:
            self._given.add(share)
        if self._loss is None:
            self._dtype = loss.dtype
            self._loss = (loss.float() if loss.element_size() < 4 else loss) * share
        else:
            self._loss.add_(loss if loss.device == self._loss.device else loss.to(self._loss.device), alpha=share)

    def result(self) -> Tensor:
        (self._given or self._shares).finish()
        assert self._loss is not None
        return self._loss.to(self._dtype)

    def _plan(self, afresh: bool = False) -> None:
        """Find out how the loss's terms combine, and count what each is a mean over."""
        verifier = Verifier(self.callee, self.batch, self.sizer, LossComparison(None))
        plan = verifier.verdict(strict=self._verify, afresh=afresh)
        self._shares = Shares(self.batch, plan)
        # The labels are counted by this call's own settings, which its first chunk shows at no extra cost.
        can_wait = plan.replays and plan.form is not None and not self.sizer.is_measuring
        self._is_unconfirmed = verifier.is_remembered and can_wait and not self.callee.references.compiled
        if self._is_unconfirmed or TermKind.COUNTED not in plan.kinds:
            return
        trials = verifier.trials
        if plan.replays:
            with trials.series():
                trial = trials.run(range(verifier.fewest_rows))
                if self._shares.count_labels(trial.mode, checked_loss(trial.result)):
                    return
            if verifier.is_remembered:
                return self._plan(afresh=True)
        self._shares.count_by_running(trials, copy.copy(self.sizer))
        self.sizer = Sizer(self.batch.rows, None)

    def _forward(self, rows: range, last: bool, stack: contextlib.ExitStack) -> tuple[Tensor, float] | None:
        """The chunk's loss and its share, or None if it does not fit the plan. `stack` must last through backward."""
        callee = self.callee
        if not last and (callee.wrappers or callee.is_distributed):
            for wrapper in callee.wrappers:
                stack.enter_context(wrapper.no_sync())
            stack.enter_context(callee.meeting_wrappers(lambda wrapper: stack.enter_context(wrapper.no_sync())))
        with self._upstream.arguments(rows.start, rows.stop, last) as (chunk, shared):
            if self._share is not None:
                return checked_loss(self.batch.call(callee.fn, chunk, rows, shared)), self._share
            with uncompiled(), Tape(chunk) as tape:
                loss = self.batch.call(callee.fn, chunk, rows, shared)
        loss = checked_loss(loss)
        if self._is_unconfirmed:
            if not self._shares.count_labels(tape, loss):
                return None
            self._is_unconfirmed = False
            if (share := self._shares.of(rows)) is not None:
                return loss, share
        return self._shares.weighted(loss, tape, rows), 1.0

    def _propagate(self, loss: Tensor, share: float, last: bool, stack: contextlib.ExitStack) -> tuple[Tensor, float]:
        self.no_retry = "their backward has begun to add to the gradients; zero those and pass a smaller chunk_size"
        # The caller's autocast is meant for the forward alone.
        for kind in self._autocast_kinds:
            stack.enter_context(torch.autocast(kind, enabled=False))
        try:
            self._backward(loss if share == 1 else loss * share)
        except RuntimeError as error:
            if "through the graph a second time" in str(error):
                add_note(error, "leakcb: pass a tensor that was computed outside loss_fn as an input or in kwargs")
            raise
        if last:
            self._upstream.finish()
        return loss.detach(), share
