"""`chunked_backward`'s work on each chunk: the forward, and the backward of the chunk's share of the loss."""

from __future__ import annotations

import abc
import bisect
import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.callee import uncompiled
from leakcb.chunking.checks.references import References
from leakcb.chunking.checks.refusal import Refusal
from leakcb.chunking.checks.tape import Tape
from leakcb.chunking.loop import RowJob, add_note
from leakcb.chunking.losses.plan import LossCheck, LossPlan
from leakcb.chunking.losses.shares import SHARE_TOLERANCE, LossShares, windows
from leakcb.chunking.losses.terms import checked_loss
from leakcb.chunking.sizing import Sizer
from leakcb.chunking.upstream import Upstream

_LossAndShare = tuple[Tensor, float]


@dataclasses.dataclass(eq=False, kw_only=True)
class BackwardJob(RowJob):
    """A subclass says what each chunk's share is."""

    backward: Callable[[Tensor], object]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._upstream = Upstream(self.batch)
        self._share: Any = 1.0
        self._total: Any = None
        kinds = filter(torch.amp.is_autocast_available, {"cuda", *(device.type for device in self.callee.devices)})
        self._autocast_kinds = list(filter(torch.is_autocast_enabled, kinds))

    @abc.abstractmethod
    def share_of(self, rows: range) -> float | None:
        """What to multiply a chunk's loss by. None if `forward` finds that out."""

    def is_last(self, rows: range) -> bool:
        """Whether no later chunk will have a backward."""
        return rows.stop == self.batch.rows

    def begin(self, rows: range) -> bool:
        # Only a chunk that is the whole batch runs unchecked.
        self._share = self.share_of(rows) if self.is_checked else 1.0
        return bool(self._share != 0)  # The mean over a chunk without weight would be 0/0.

    def forward(self, rows: range, last: bool) -> _LossAndShare:
        with self._upstream.arguments(rows, last) as (chunk, shared):
            return checked_loss(self.batch.call(self.callee.fn, chunk, rows, shared)), self._share

    def compute(self, rows: range) -> _LossAndShare:
        last = self.is_last(rows)
        with contextlib.ExitStack() as stack:
            if not last and (self.callee.wrappers or self.callee.is_distributed):
                self.callee.stop_syncing(stack)
            loss, share = self.forward(rows, last)
            self.no_retry = "their backward has begun to add to the gradients; zero those and pass a smaller chunk_size"
            # The caller's autocast is meant for the forward alone.
            for kind in self._autocast_kinds:
                stack.enter_context(torch.autocast(kind, enabled=False))
            try:
                self.backward(loss if share == 1 else loss * share)
            except RuntimeError as error:
                if "through the graph a second time" in str(error):
                    add_note(error, "leakcb: pass a tensor that was computed outside loss_fn as an input or in kwargs")
                raise
            if last:
                self._upstream.finish()
        return loss.detach(), share

    def keep(self, rows: range, result: _LossAndShare) -> None:
        loss, share = result
        if self._total is None:
            self._dtype = loss.dtype
            self._total = loss.to(torch.promote_types(loss.dtype, torch.float32)) * share
        else:
            self._total.add_(loss if loss.device == self._total.device else loss.to(self._total.device), alpha=share)

    def result(self) -> Any:
        return self._total.to(self._dtype)


class _StalePlan(Exception):
    """The loss has changed in a way that the function's references do not show."""


class PlannedBackward(BackwardJob):
    """Takes the shares from what the loss computes."""

    _shares: LossShares | None = None
    #: Whether the plan is an earlier call's, and the first chunk has yet to show that it still fits.
    _is_unconfirmed = False

    def check(self, afresh: bool = False) -> None:
        """Find out how the loss's terms combine, and count what each is a mean over."""
        check = LossCheck(self)
        result = check.run(afresh=afresh)
        plan = result.value or LossPlan()
        self._shares = shares = LossShares(self.batch, plan)
        # The labels must be counted by this call's own settings, which its first chunk shows without a trial.
        can_wait = plan.replays and plan.form and not self.sizer.is_measuring and not self.callee.references.compiled
        self._is_unconfirmed = check.is_remembered and bool(can_wait)
        if self._is_unconfirmed or not shares.counted:
            return
        rows = check.small_chunk(result)
        if plan.replays:
            with check.trials.series():
                trial = check.trials.run(rows)
                if shares.count_labels(trial.watcher, checked_loss(trial.result)):
                    return
            if check.is_remembered:
                return self.check(afresh=True)
        shares.count_by_running(check.trials, self.sizer)
        self.sizer = Sizer(self.batch.rows, None)  # From here on, `stops` set the sizes.

    def next_piece(self) -> range | None:
        piece = super().next_piece()
        if piece is None or not (self._shares and self._shares.stops):
            return piece
        stops = self._shares.stops
        return range(piece.start, min(piece.stop, stops[bisect.bisect_right(stops, piece.start)]))

    def share_of(self, rows: range) -> float | None:
        return self._shares.of(rows) if self._shares and not self._is_unconfirmed else None

    def compute(self, rows: range) -> _LossAndShare:
        if self._is_unconfirmed:
            random_state = torch.get_rng_state()
            with contextlib.suppress(_StalePlan):
                return super().compute(rows)
            # No gradient has been added yet, so the call can start again.
            torch.set_rng_state(random_state)
            self.check(afresh=True)
            self.begin(rows)
        return super().compute(rows)

    def forward(self, rows: range, last: bool) -> _LossAndShare:
        shares = self._shares
        if self._share is not None or shares is None:
            return super().forward(rows, last)
        with self._upstream.arguments(rows, last) as (chunk, shared), uncompiled(), Tape(chunk) as tape:
            loss = self.batch.call(self.callee.fn, chunk, rows, shared)
        checked_loss(loss)
        if self._is_unconfirmed:
            if not shares.count_labels(tape, loss):
                raise _StalePlan
            self._is_unconfirmed = False
            if (share := shares.of(rows)) is not None:
                return loss, share
        return shares.weighted(loss, tape, rows), 1.0

    def result(self) -> Any:
        if self._shares:
            self._shares.check_totals()
        return super().result()


@dataclasses.dataclass(eq=False, kw_only=True)
class WeightedBackward(BackwardJob):
    """Takes the shares from the caller's `weight`."""

    weight: Callable[..., Any]
    _total_weight = 0.0
    _shares_so_far = 0.0
    #: The last piece of the batch that has any weight.
    _last_window = range(0)

    def check(self) -> None:
        batch = self.batch
        if self.needs_trials():
            check = LossCheck(self)
            check.weigh = self._weigh
            check.run(*References(self.weight).signature)
        self._total_weight = 0.0
        step = None if self.sizer.is_automatic else self.sizer.next_rows(batch.rows)
        for window in windows(batch.rows, batch.tensors, step):
            if weight := self._weigh(window):
                self._total_weight += weight
                self._last_window = window

    def share_of(self, rows: range) -> float:
        # With nothing to average over, one chunk stands for the batch: it gives what the unsplit call would,
        # and the other DDP ranks are waiting for a backward.
        return self._weigh(rows) / self._total_weight if self._total_weight else float(rows.start == 0)

    def is_last(self, rows: range) -> bool:
        window = self._last_window
        if rows.stop >= window.stop:
            return True
        return rows.stop > window.start and not self._weigh(range(rows.stop, window.stop))

    def keep(self, rows: range, result: _LossAndShare) -> None:
        super().keep(rows, result)
        self._shares_so_far += self._share

    def result(self) -> Any:
        if not math.isclose(self._shares_so_far, 1, rel_tol=SHARE_TOLERANCE):
            raise Refusal(
                f"the chunks' weights add up to {self._shares_so_far:.3g} times the batch's, so the gradients are "
                "wrong; weight must return a count or a sum over the chunk's rows"
            )
        return super().result()

    def _weigh(self, rows: Sequence[int]) -> float:
        chunk = self.batch.cut(rows) if isinstance(rows, range) else self.batch.take(rows)
        with torch.no_grad():
            weight = self.weight(*self.batch.inputs(chunk, rows))
        if isinstance(weight, Tensor) and weight.numel() != 1:
            raise Refusal(f"weight returned a tensor of shape {tuple(weight.shape)}; return its sum")
        number = float(weight)
        if not 0 <= number < math.inf:
            raise Refusal(f"weight returned {number}; return a count of 0 or more")
        return number
