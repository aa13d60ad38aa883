"""Scales each chunk's loss by a plan, so that the chunks' gradients add up to the whole batch's."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.refusal import Refusal, depends_on_split
from leakcb.chunking.checks.tape import Tape
from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.loop import RowJob, work_through
from leakcb.chunking.losses.combining import TermKind
from leakcb.chunking.losses.counts import Count
from leakcb.chunking.losses.plan import LossPlan
from leakcb.chunking.losses.terms import Term, checked_loss, form_of, terms_of, zero_with_graph
from leakcb.chunking.sizing import Sizer

# Labels are counted this many elements at a time, as counting a whole batch takes memory of its own.
_WINDOW_ELEMENTS = 1 << 17
# The shares may miss 1 by this much, since a count may be summed in half precision.
SHARE_TOLERANCE = 1e-2


class LossShares:
    """A plan, with this batch's counts. Terms are known by their index in the plan."""

    def __init__(self, batch: Batch, plan: LossPlan) -> None:
        self._batch = batch
        self._form = plan.form
        self._kinds = list(plan.kinds)
        self.counted = [index for index, kind in enumerate(plan.kinds) if kind is TermKind.COUNTED]
        #: What each counted term is divided by in the whole batch.
        self._totals: dict[int, float] = {}
        #: The counts that can be worked out for a chunk before it runs.
        self._replayable: dict[int, Count] = {}
        #: What a counting pass has found, less what the real chunks have had so far.
        self._outstanding: dict[int, float] = {}
        #: Where chunks must end, if their counts may depend on their random numbers.
        self.stops: list[int] = []

    def count_labels(self, tape: Tape, loss: Tensor) -> bool:
        """Work out the batch's counts by the calls that gave one chunk's. False if that chunk does not fit the plan."""
        terms = terms_of(tape.node_of(loss))
        if form_of(terms, tape) != self._form:
            return False
        counts = {index: Count(terms[index]) for index in self.counted}
        if not all(count.can_replay(tape) for count in counts.values()):
            return False
        for index, count in counts.items():
            inputs = [self._batch.tensors[each] for each in count.inputs]
            found = [self._replay(count, rows) for rows in windows(self._batch.rows, inputs)]
            if all(counts_once for _, counts_once in found):
                self._kinds[index] = TermKind.MEAN
            elif self._set_total(index, count, sum(raw for raw, _ in found)):
                self._replayable[index] = count
        return True

    def count_by_running(self, trials: Trials, sizer: Sizer) -> None:
        """Get the batch's counts from a pass through the function, which draws the same noise as the real one."""
        job = _CountingPass(trials, copy.copy(sizer), self)
        with trials.series():
            work_through(job)
        for index, count in job.counts.items():
            if self._set_total(index, count, job.raw[index]):
                self._outstanding[index] = job.raw[index]

    def of(self, rows: range) -> float | None:
        """The share of a chunk's whole loss. None if its terms must be scaled one by one."""
        if all(kind in (TermKind.MEAN, TermKind.FIXED) for kind in self._kinds):
            return len(rows) / self._batch.rows if self._batch.rows else 1.0
        if all(kind is TermKind.SUM for kind in self._kinds):
            return 1.0
        if not self._has_one_count():
            return None
        ((index, count),) = self._replayable.items()
        raw, _ = self._replay(count, rows)
        # The mean over a chunk that counts for nothing is 0/0, which no share can scale away.
        return count.divisor(raw) / self._totals[index] or None

    def weighted(self, loss: Tensor, tape: Tape, rows: range) -> Tensor:
        """The loss, put together again with each term scaled by its own share."""
        by_rows = len(rows) / self._batch.rows
        total: Any = 0.0
        for index, term in enumerate(self.checked_terms(tape, loss)):
            kind = self._kinds[index]
            share = 1.0 if kind is TermKind.SUM else by_rows
            if kind is TermKind.FIXED and self._has_one_count():
                share = 0.0  # Only a chunk without labels comes here, and the others carry the whole term.
            elif kind is TermKind.COUNTED:
                count = Count(term)
                raw = count.observed(tape)
                self._outstanding[index] = self._outstanding.get(index, math.nan) - raw
                share = count.divisor(raw) / self._totals[index]
                if term.node is None:  # A number over a count, such as an epsilon, is in the batch's loss only once.
                    share *= by_rows
            if share:
                total = total + term.value() * share
            elif term.node:
                total = total + term.value(zero_with_graph(term.node))
        return total.to(loss.device, loss.dtype).reshape(loss.shape)  # type: ignore[no-any-return]

    def checked_terms(self, tape: Tape, loss: Tensor) -> list[Term]:
        terms = terms_of(tape.node_of(loss))
        if self._form is None or form_of(terms, tape)[0] != self._form[0]:
            raise depends_on_split(
                "the loss adds up other terms in one chunk than in another, so their shares are not known",
                "Compute the same terms for any rows, pass weight",
            )
        return terms

    def check_totals(self) -> None:
        for index, outstanding in self._outstanding.items():
            if abs(outstanding) > SHARE_TOLERANCE * abs(self._totals[index]):
                raise Refusal(
                    "the number of elements that the loss is a mean over changed between two passes, so the gradients "
                    "are wrong; zero them, and draw random masks outside loss_fn"
                )

    def _has_one_count(self) -> bool:
        """Whether one count, known before the chunk runs, gives the share of its whole loss."""
        varying = len(self._kinds) - self._kinds.count(TermKind.FIXED)
        if varying > 1 or not self._replayable:
            return False
        return len(self._kinds) == 1 or all(count.adds_up for count in self._replayable.values())

    def _set_total(self, index: int, count: Count, raw: float) -> bool:
        """Return whether there is anything to average over. If not, each chunk gives what the unsplit call would."""
        self._totals[index] = count.divisor(raw)
        if not self._totals[index]:
            self._kinds[index] = TermKind.MEAN
        return bool(self._totals[index])

    def _replay(self, count: Count, rows: range) -> tuple[float, bool]:
        tensors = list(self._batch.tensors)
        if len(rows) < self._batch.rows:
            for index in count.inputs:  # Cutting the other inputs too would only take time.
                tensors[index] = tensors[index].narrow(self._batch.dim, rows.start, len(rows))
        return count.replayed(tensors)


class _CountingPass(RowJob):
    """Runs the forward alone, and adds up the counts of some terms."""

    keeps_all = True  # The real chunks will have these sizes, and keep their activations.

    def __init__(self, trials: Trials, sizer: Sizer, shares: LossShares) -> None:
        super().__init__(trials.callee, trials.batch, sizer)
        self._trials = trials
        self._shares = shares
        self.raw = dict.fromkeys(shares.counted, 0.0)
        self.counts: dict[int, Count] = {}

    def compute(self, rows: range) -> Trial:
        return self._trials.run(rows, noisy=True)

    def keep(self, rows: range, result: Trial) -> None:
        terms = self._shares.checked_terms(result.watcher, checked_loss(result.result))
        self._shares.stops.append(rows.stop)
        for index in self.raw:
            self.counts[index] = Count(terms[index])
            self.raw[index] += self.counts[index].observed(result.watcher)


def windows(rows: int, read: Sequence[Tensor], step: int | None = None) -> list[range]:
    """The rows in pieces of `step`, or else in pieces that have a moderate number of the elements of `read`."""
    row_elements = max(map(Tensor.numel, read), default=1) // max(1, rows)
    step = step or max(1, _WINDOW_ELEMENTS // max(1, row_elements))
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]
