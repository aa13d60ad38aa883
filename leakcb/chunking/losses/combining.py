"""The ways in which a term may combine over chunks, and what one sample says for or against each."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.rows import pools_rows
from leakcb.chunking.losses.observing import ObservedTerm
from leakcb.support import signals


class TermKind(enum.Enum):
    #: The same in each chunk, as a weight penalty is.
    FIXED = enum.auto()
    SUM = enum.auto()
    #: A mean over a number that is the same for each row.
    MEAN = enum.auto()
    #: A mean over a number that depends on the values, such as that of the labels which are not padding.
    COUNTED = enum.auto()


class SplitTerm(NamedTuple):
    """One term of the loss, for a whole sample and for each of its two parts."""

    whole: ObservedTerm
    first: ObservedTerm
    second: ObservedTerm

    def is_divided_by_size(self) -> bool:
        """Whether it is divided by a Python number that differs between chunks."""
        return not math.isclose(self.whole.coefficient, self.first.coefficient)

    def has_elements_by_rows(self, power: int) -> bool:
        """Whether the number of reduced elements grows with that power of the rows."""
        whole, part, _ = self
        return bool(whole.elements * len(part.rows) ** power == part.elements * len(whole.rows) ** power)

    def counts_add_up(self) -> bool:
        return _is_near(self.first.raw_count + self.second.raw_count, self.whole.raw_count)

    def miss(self, kind: TermKind) -> float:
        """By how much the parts, combined in this way, miss the term of the whole sample."""
        parts = (self.first, self.second)
        if kind is TermKind.FIXED:
            return max(_distance(part.value, self.whole.value) for part in parts)
        total = self.first.count.divisor(self.first.raw_count + self.second.raw_count)
        combined = 0.0
        for part in parts:
            if kind is TermKind.COUNTED and total:
                share = part.count.divisor(part.raw_count) / total
            else:
                share = 1.0 if kind is TermKind.SUM else len(part.rows) / len(self.whole.rows)
            if share:  # The mean over nothing is NaN.
                combined += share * part.value
        return _distance(combined, self.whole.value)

    def keeps_weights(self, kind: TermKind) -> bool:
        """Whether each element would weigh in a part, combined in this way, what it weighs in the whole sample."""
        whole, part, _ = self
        by_rows = len(part.rows) / len(whole.rows)
        if kind is TermKind.COUNTED and not self.counts_add_up():
            return False
        if len(whole.normalizers) == len(part.normalizers):
            for in_whole, in_part in zip(whole.normalizers, part.normalizers, strict=True):
                if not _is_near(in_part, in_whole) and not _is_near(in_part, in_whole * by_rows):
                    return False
        if not whole.count.is_of_labels or not part.raw_count or kind is TermKind.FIXED:
            return True
        if whole.count.weights_from_chunk() != part.count.weights_from_chunk():
            return False
        by_labels = part.raw_count / whole.raw_count if whole.raw_count else math.inf
        share = {TermKind.SUM: 1.0, TermKind.MEAN: by_rows, TermKind.COUNTED: by_labels}[kind]
        return _is_near(share * part.coefficient, by_labels * whole.coefficient)

    def replays(self, batch: Batch) -> bool:
        """Whether the calls that gave one chunk's count give that of the others, which have other sizes."""
        if not all(each.count.can_replay(each.tape) for each in self):
            return False
        pairs = zip(self, (self.first, self.second, self.whole), strict=True)
        with signals.suppress(Exception):
            return all(_is_near(one.count.replayed(batch.take(other.rows))[0], other.raw_count) for one, other in pairs)
        return False

    def speaks_for_other_data(self, kind: TermKind) -> bool:
        """Whether other values would give the term the same kind."""
        term = self.whole.term
        if kind is TermKind.FIXED or term.node is None:
            return True
        if term.reduction is None or (kind is not TermKind.COUNTED and self.whole.count.source):
            return False
        # Equal rows would pass whatever the function does with them.
        if math.isclose(self.first.value, self.second.value, rel_tol=1e-6):
            return False
        part = self.first.term.node
        return not (part and pools_rows(term.node.parents, part.parents))


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-2)  # A count may be summed in half precision.


def _distance(a: float, b: float) -> float:
    if a == b or (math.isnan(a) and math.isnan(b)):
        return 0.0
    return abs(a - b) if math.isfinite(a - b) else math.inf
