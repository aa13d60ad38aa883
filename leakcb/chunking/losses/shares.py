"""Scales each chunk's loss, so that the chunks' gradients add up to the whole batch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.references import References
from leakcb.chunking.checks.refusal import Refusal, depends_on_split
from leakcb.chunking.checks.tape import Tape
from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.loop import RowJob, work_through
from leakcb.chunking.losses.counts import Count
from leakcb.chunking.losses.observing import checked_loss
from leakcb.chunking.losses.plan import Plan, TermKind, form_of
from leakcb.chunking.losses.terms import Term, empty_stand_in, terms_of
from leakcb.chunking.sizing import Sizer

# Labels are counted this many elements at a time, as counting a whole batch takes memory of its own.
_WINDOW_ELEMENTS = 1 << 17
# The shares may miss 1 by this much, since a count may be summed in half precision.
_SHARE_TOLERANCE = 1e-2


class Shares:
    """Without a plan's terms, each chunk counts by its rows."""

    def __init__(self, batch: Batch, plan: Plan) -> None:
        self._batch, self._plan, self._kinds = batch, plan, list(plan.kinds)
        self._counts: dict[int, Count] = {}
        self._totals: dict[int, float] = {}
        self._missing: dict[int, float] = {}
        #: Where chunks must end, if their counts may depend on their random numbers.
        self.stops: list[int] = []

    def count_labels(self, tape: Tape, loss: Tensor) -> bool:
        """Work out the batch's counts by the calls that gave one chunk's. False if that chunk does not fit the plan."""
        terms = terms_of(tape.node_of(loss))
        if form_of(terms, tape) != self._plan.form:
            return False
        counts = {index: Count(terms[index]) for index in self._counted()}
        if not all(count.can_replay(tape) for count in counts.values()):
            return False
        for index, count in counts.items():
            found = [count.replayed(self._cut(rows, count)) for rows in _windows(self._batch, count.inputs())]
            if all(is_even for _, is_even in found):
                self._kinds[index] = TermKind.MEAN
            else:
                self._counts[index] = count
                self._set_total(index, count, sum(raw for raw, _ in found))
        return True

    def count_by_running(self, trials: Trials, sizer: Sizer) -> None:
        """Get the batch's counts from a pass through the function, which draws the same noise as the real one."""
        job = _Counting(trials, sizer, self._plan, self._counted())
        with trials.series():
            work_through(job)
        self.stops = job.stops
        for index, count in job.counts.items():
            self._set_total(index, count, job.raw[index])
        self._missing = {index: job.raw[index] for index in self._totals}

    def of(self, rows: range) -> float | None:
        """The share of a chunk's whole loss. None if its terms must be scaled one by one."""
        kinds = [kind for kind in self._kinds if kind is not TermKind.FIXED]
        if all(kind is TermKind.MEAN for kind in kinds):
            return len(rows) / self._batch.rows if self._batch.rows else 1.0
        if all(kind is TermKind.SUM for kind in self._kinds):
            return 1.0
        if not self._has_one_count():
            return None
        ((index, count),) = self._counts.items()
        # The mean over a chunk that counts for nothing is 0/0.
        return count.finish(count.replayed(self._cut(rows, count))[0]) / self._totals[index] or None

    def weighted(self, loss: Tensor, tape: Tape, rows: range) -> Tensor:
        """The loss, put together again with each term scaled by its own share."""
        terms = checked_terms(self._plan, tape, loss)
        by_rows = len(rows) / self._batch.rows
        total: Any = 0.0
        for index, (term, kind) in enumerate(zip(terms, self._kinds, strict=True)):
            share = 1.0 if kind is TermKind.SUM else by_rows
            if kind is TermKind.FIXED and self._has_one_count():
                share = 0.0  # Only a chunk without labels comes here, and the others carry the whole term.
            elif kind is TermKind.COUNTED:
                count = Count(term)
                raw = count.observed(tape)
                self._missing[index] = self._missing.get(index, math.nan) - raw
                # A number over a count, such as an epsilon, is in the batch's loss only once.
                share = count.finish(raw) / self._totals[index] * (by_rows if term.node is None else 1)
            if share:
                total = total + term.value() * share
            elif term.node is not None:
                total = total + term.value(empty_stand_in(term.node))
        return total.to(loss.device, loss.dtype).reshape(loss.shape)  # type: ignore[no-any-return]

    def finish(self) -> None:
        for index, missing in self._missing.items():
            if abs(missing) > _SHARE_TOLERANCE * abs(self._totals[index]):
                raise Refusal(
                    "the number of elements that the loss is a mean over changed between two passes, so the gradients "
                    "are wrong; zero them, and draw random masks outside loss_fn"
                )

    def _has_one_count(self) -> bool:
        """Whether one count, known before the chunk runs, gives the share of its whole loss."""
        if len(self._kinds) - self._kinds.count(TermKind.FIXED) > 1 or not self._counts:
            return False
        return len(self._kinds) == 1 or all(count.is_exact_share for count in self._counts.values())

    def _counted(self) -> list[int]:
        return [index for index, kind in enumerate(self._kinds) if kind is TermKind.COUNTED]

    def _set_total(self, index: int, count: Count, raw: float) -> None:
        if total := count.finish(raw):
            self._totals[index] = total
        else:
            # With nothing to average over, each chunk gives what the unsplit call would.
            self._kinds[index] = TermKind.MEAN
            self._counts.pop(index, None)

    def _cut(self, rows: range, count: Count) -> list[Tensor]:
        """Only the inputs that the count reads are cut."""
        tensors = list(self._batch.tensors)
        for index in count.inputs() if len(rows) < self._batch.rows else ():
            tensors[index] = tensors[index].narrow(self._batch.dim, rows.start, len(rows))
        return tensors


class GivenShares:
    """Each chunk's share by the caller's `weight`."""

    def __init__(self, batch: Batch, weight: Callable[..., Tensor | float]) -> None:
        self._batch, self._weight = batch, weight
        self._total, self._shares = 0.0, 0.0
        self._last_window = range(batch.rows)

    def outline(self) -> list[Any]:
        return References(self._weight).outline

    def count_all(self, chunk_size: int | None) -> None:
        self._total = 0.0
        for window in _windows(self._batch, range(len(self._batch.tensors)), chunk_size):
            if count := self.count(window):
                self._total += count
                self._last_window = window

    def count(self, rows: Sequence[int]) -> float:
        batch = self._batch
        chunk = batch.cut(rows.start, rows.stop) if isinstance(rows, range) else batch.take(rows)
        with torch.no_grad():
            count = self._weight(*batch.inputs(chunk, rows))
        if isinstance(count, Tensor) and count.numel() != 1:
            raise Refusal(f"weight returned a tensor of shape {tuple(count.shape)}; return its sum")
        if not 0 <= (number := float(count)) < math.inf:
            raise Refusal(f"weight returned {number}; return a count of 0 or more")
        return number

    def of(self, rows: range) -> float:
        # With nothing to average over, one chunk stands for the batch: it gives what the unsplit call would,
        # and the other DDP ranks are waiting for a backward.
        return self.count(rows) / self._total if self._total else float(rows.start == 0)

    def none_after(self, row: int) -> bool:
        window = self._last_window
        if not self._total or row >= window.stop:
            return True
        return row > window.start and not self.count(range(row, window.stop))

    def add(self, share: float) -> None:
        self._shares += share

    def finish(self) -> None:
        if not math.isclose(self._shares, 1, rel_tol=_SHARE_TOLERANCE):
            raise Refusal(
                f"the chunks' weights add up to {self._shares:.3g} times the batch's, so the gradients are wrong; "
                "weight must return a count or a sum over the chunk's rows"
            )


class _Counting(RowJob):
    """Runs the forward alone, and adds up the counts of some terms."""

    keeps_all = True  # The real chunks will have these sizes, and keep their activations.

    def __init__(self, trials: Trials, sizer: Sizer, plan: Plan, indices: Sequence[int]) -> None:
        super().__init__(trials.callee, trials.batch, sizer)
        self._trials, self._plan = trials, plan
        self.raw = dict.fromkeys(indices, 0.0)
        self.counts: dict[int, Count] = {}
        self.stops: list[int] = []

    def check(self) -> None:
        pass

    def compute(self, rows: range) -> Trial:
        return self._trials.run(rows, silent=False)

    def keep(self, rows: range, result: Trial) -> None:
        terms = checked_terms(self._plan, result.mode, checked_loss(result.result))
        self.stops.append(rows.stop)
        for index in self.raw:
            self.counts[index] = Count(terms[index])
            self.raw[index] += self.counts[index].observed(result.mode)


def checked_terms(plan: Plan, tape: Tape, loss: Tensor) -> list[Term]:
    terms = terms_of(tape.node_of(loss))
    if plan.form is None or form_of(terms, tape)[:-1] != plan.form[:-1]:
        raise depends_on_split(
            "the loss adds up other terms in one chunk than in another, so their shares are not known",
            "Compute the same terms for any rows, pass weight",
        )
    return terms


def _windows(batch: Batch, read: Sequence[int], step: int | None = None) -> Iterator[range]:
    """`read` has the indices of the inputs that are counted."""
    row_elements = max((batch.tensors[index].numel() for index in read), default=1) // max(1, batch.rows)
    step = step or max(1, _WINDOW_ELEMENTS // max(1, row_elements))
    return (range(start, min(start + step, batch.rows)) for start in range(0, batch.rows, step))
