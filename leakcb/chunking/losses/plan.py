"""Finds out from samples how each term of a loss combines over chunks, or refuses the loss."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

from leakcb.chunking import columns
from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.refusal import Refusal, Unrepeatable, depends_on_split
from leakcb.chunking.checks.rows import mixed_rows, pools_rows
from leakcb.chunking.checks.sampling import Sample
from leakcb.chunking.checks.tape import Tape, TapeNode
from leakcb.chunking.checks.trials import Trials
from leakcb.chunking.checks.verify import ComparisonResult
from leakcb.chunking.losses.counts import Count
from leakcb.chunking.losses.observing import (
    LossTrial,
    Observed,
    observe,
    refuse_curves,
    refuse_mixing,
    refuse_unexplained_zero,
)
from leakcb.chunking.losses.terms import Term
from leakcb.support import signals

# Below this share of the tolerance, a loss's elements are taken for the rounding errors of numbers near one.
_FLOOR = 1e-2
# Where rounding or noise may hide this share of a term, its elements are looked at too.
_BLURRED = 1e-3


class TermKind(enum.Enum):
    #: The same in each chunk, as a weight penalty is.
    FIXED = enum.auto()
    SUM = enum.auto()
    #: A mean over a number that is the same for each row.
    MEAN = enum.auto()
    #: A mean over a number that depends on the values, such as that of the labels which are not padding.
    COUNTED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Plan:
    """It holds no tensor, since it is remembered from call to call."""

    kinds: tuple[TermKind, ...] = (TermKind.MEAN,)
    #: What the terms looked like. None if the loss is one term, whatever it adds up.
    form: tuple[Any, ...] | None = None
    #: Whether the counts follow from the inputs. Otherwise only a pass through the function gives them.
    replays: bool = True


def form_of(terms: Sequence[Term], tape: Tape) -> tuple[Any, ...]:
    """Equal for two chunks whose terms combine in the same way."""
    forms = [
        (term.node and term.node.name, term.reduction, term.divisor is None, term.node and term.node.is_ragged)
        for term in terms
    ]
    return (*forms, bool(tape.computed_with))


class LossComparison:
    """With `weigh`, which gives the count of some rows, the loss must be a mean over that."""

    # Over one label and some padding, a mean and a sum are the same.
    fewest_rows = 6

    def __init__(self, weigh: Callable[[Sequence[int]], float] | None) -> None:
        self._weigh = weigh

    def unchecked(self) -> ComparisonResult[Plan]:
        return ComparisonResult(Plan())

    def at_one_size(self, trials: Trials, sample: Sample) -> ComparisonResult[Plan]:
        (run,) = observe(trials, sample.rows)
        if self._weigh:
            return self.unchecked()
        if sample.first:
            refuse_mixing(trials, sample, range(len(run.terms)))
        if any(each.term.reduction == "sum" and each.is_from_rows and not each.term.divisor for each in run.terms):
            raise depends_on_split(
                "loss_fn runs at only one chunk size, so it is not known whether its sum is divided by the rows",
                "Return a mean, pass weight",
            )
        kinds = tuple(_guesses(trials.batch, run, each, each)[0] for each in run.terms)
        return ComparisonResult(Plan(kinds, form_of(run.parts, run.tape), replays=False))

    def across_sizes(self, trials: Trials, sample: list[Sample]) -> ComparisonResult[Plan]:
        triples = []
        for each in sample:
            (whole,) = observe(trials, each.rows)
            first, second = observe(trials, each.first, each.second)
            trials.refuse_prefixes(whole.trial, second.trial)
            triples.append((whole, first, second))
        runs = [run for triple in triples for run in triple]
        forms = {form_of(run.parts, run.tape) for run in runs}
        # A loop over the rows makes a term of each, and `weight` speaks of the whole loss.
        form = forms.pop() if len(forms) == 1 and not self._weigh else None
        for run in runs if form is None else ():
            run.merge_terms()
        kinds = tuple(self._kind(trials, sample, triples, index) for index in range(len(runs[0].terms)))
        counted = [index for index, kind in enumerate(kinds) if kind is TermKind.COUNTED and not self._weigh]
        replays = all(_replays(trials.batch, triple, index) for triple in triples for index in counted)
        whole, first, second = triples[0]
        lasts = all(map(_lasts, kinds, whole.terms, first.terms, second.terms)) if form else bool(self._weigh)
        return ComparisonResult(
            Plan(kinds, form, replays), lasts and math.isfinite(sum(each.value for each in whole.terms))
        )

    def _kind(
        self, trials: Trials, sample: list[Sample], triples: list[tuple[LossTrial, LossTrial, LossTrial]], index: int
    ) -> TermKind:
        # A divisor that Python has computed shows only in a sample whose parts differ in it.
        whole, first, _ = max(triples, key=lambda runs: _is_divided(runs[0].terms[index], runs[1].terms[index]))
        mine, part = whole.terms[index], first.terms[index]
        refuse_curves(mine.term)
        guesses = [TermKind.COUNTED] if self._weigh else _guesses(trials.batch, whole, mine, part)
        if mine.term.node is None and mine.term.divisor is not None:
            return TermKind.COUNTED  # This is an epsilon, which has no gradient.
        if not self._weigh and not any(run.terms[index].size for triple in triples for run in triple):
            refuse_unexplained_zero(mine.term, part.term)
        tolerance = trials.tolerance()
        misses = {kind: [self._miss(kind, triple, index) for triple in triples] for kind in guesses}

        # A new model's rows have nearly the same loss, so values that agree prove less than weights that do.
        possible = [kind for kind in guesses if all(self._keeps_weights(kind, each, index) for each in triples)]

        def fitting(margin: Callable[[Observed], float]) -> TermKind | None:
            margins = [max(margin(run.terms[index]) for run in triple) for triple in triples]
            return next((kind for kind in possible if all(map(float.__le__, misses[kind], margins))), None)

        kind = fitting(lambda each: tolerance * each.size)
        is_sharp = kind is not None and tolerance * mine.size <= _BLURRED * abs(mine.value)
        kind = kind or fitting(lambda each: tolerance * (each.size + _FLOOR * each.unit))
        grows = mine.elements * len(first.rows) == part.elements * len(whole.rows)
        if not is_sharp and grows and not self._weigh:
            refuse_mixing(trials, sample[0], [index] if whole.is_apart else range(len(whole.parts)))
        if kind is not None:
            return kind
        (again,) = observe(trials, sample[0].rows)
        if abs(again.value - whole.value) > tolerance * mine.size:
            raise Unrepeatable
        is_of_pairs = 0 < mine.elements * len(first.rows) ** 2 == part.elements * len(whole.rows) ** 2
        if trials.is_random and not is_of_pairs:
            return _kind_under_noise(guesses, {kind: sum(each) for kind, each in misses.items()}, mine)
        raise self._refusal(trials, triples, index, misses[guesses[0]])

    def _keeps_weights(self, kind: TermKind, triple: tuple[LossTrial, LossTrial, LossTrial], index: int) -> bool:
        """Whether each element would weigh in a part, combined in this way, what it weighs in the whole sample."""
        whole, first, second = triple
        mine, part = whole.terms[index], first.terms[index]
        by_rows = len(first.rows) / len(whole.rows)
        if whole.is_random:
            return True
        if kind is TermKind.COUNTED and not _is_near(part.raw_count + second.terms[index].raw_count, mine.raw_count):
            return False
        if len(mine.normalizers) == len(part.normalizers):
            for ours, theirs in zip(mine.normalizers, part.normalizers, strict=True):
                if not _is_near(theirs, ours) and not _is_near(theirs, ours * by_rows):
                    return False
        is_over_labels = mine.term.divisor is None and Count(mine.term).source is not None
        if not is_over_labels or not part.raw_count or kind is TermKind.FIXED:
            return True
        if Count(mine.term).class_weights() != Count(part.term).class_weights():
            return False
        by_labels = part.raw_count / mine.raw_count if mine.raw_count else math.inf
        share = {TermKind.SUM: 1.0, TermKind.MEAN: by_rows, TermKind.COUNTED: by_labels}[kind]
        return _is_near(share * part.coefficient, by_labels * mine.coefficient)

    def _miss(self, kind: TermKind, triple: tuple[LossTrial, LossTrial, LossTrial], index: int) -> float:
        """By how much the parts, combined in this way, miss the term of the whole sample."""
        whole, *parts = triple
        values, expected = [part.terms[index].value for part in parts], whole.terms[index].value
        if kind is TermKind.FIXED:
            return max(_distance(value, expected) for value in values)
        shares = [1.0 if kind is TermKind.SUM else len(part.rows) / len(whole.rows) for part in parts]
        if kind is TermKind.COUNTED:
            counts, total = self._counts(triple, index)
            shares = [count / total for count in counts] if total else shares
        return _distance(sum(share * value for share, value in zip(shares, values, strict=True) if share), expected)

    def _counts(self, triple: tuple[LossTrial, LossTrial, LossTrial], index: int) -> tuple[list[float], float]:
        whole, *parts = triple
        if not self._weigh:
            raw = [part.terms[index].raw_count for part in parts]
            finished = [Count(part.terms[index].term).finish(each) for part, each in zip(parts, raw, strict=True)]
            return finished, Count(parts[0].terms[index].term).finish(sum(raw))
        counts, total = [self._weigh(part.rows) for part in parts], self._weigh(whole.rows)
        if not _is_near(sum(counts), total):
            raise Refusal(
                f"the chunks' weights add up to {sum(counts) / total if total else math.inf:.3g} times the batch's; "
                "weight must return a count or a sum over the chunk's rows"
            )
        return counts, total

    def _refusal(
        self, trials: Trials, triples: list[tuple[LossTrial, LossTrial, LossTrial]], index: int, misses: list[float]
    ) -> Refusal:
        whole, first, second = triples[misses.index(max(misses))]
        values = [f"{run.terms[index].value:.6g}" for run in (whole, first, second)]
        problem = (
            f"{'a term of the loss' if len(whole.terms) > 1 else 'the loss'} is {values[0]} for {len(whole.rows)} "
            f"rows, and {values[1]} and {values[2]} for their two parts"
        )
        if self._weigh:
            return depends_on_split(
                f"{problem}, which is not their mean by weight",
                "Make weight return the count that the loss's mean is over, or leave it out",
            )
        way_out = (
            "If the loss is a mean over some count, pass weight. If it compares rows, as a contrastive loss does, "
            "compute their features with chunked_apply(..., grad=True) and the loss from all of them"
        )
        return mixed_rows(trials, f"{problem}, which is neither their mean nor their sum", way_out)


def _guesses(batch: Batch, run: LossTrial, whole: Observed, part: Observed) -> list[TermKind]:
    """The kinds that a term may be of. The first is the one that its calls speak for."""
    term = whole.term
    if not whole.is_from_rows:
        return [TermKind.FIXED, TermKind.MEAN, TermKind.SUM]
    is_divided = _is_divided(whole, part)
    if term.reduction == "sum" and not term.divisor and not is_divided and whole.elements != part.elements:
        return [TermKind.SUM, TermKind.MEAN]
    if term.reduction is None and not term.divisor:
        return [TermKind.MEAN, TermKind.SUM]
    # Numbers that have passed through Python may set a length or a divisor, and no tape can follow them there.
    through_python = run.tape.computed_with or any(columns.has_numbers(batch.columns[path]) for path in batch.split)
    is_ragged = term.node is not None and term.node.is_ragged
    if Count(term).source or is_ragged or (through_python and (is_divided or term.reduction == "mean")):
        return [TermKind.COUNTED, TermKind.MEAN, TermKind.SUM]
    return [TermKind.MEAN, TermKind.SUM, TermKind.COUNTED]


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-2)  # A count may be summed in half precision.


def _is_divided(whole: Observed, part: Observed) -> bool:
    return not math.isclose(whole.coefficient, part.coefficient)


def _kind_under_noise(guesses: list[TermKind], misses: dict[TermKind, float], observed: Observed) -> TermKind:
    """Noise blurs the values, but a sum is still about twice a mean."""
    nearest = min(guesses, key=misses.__getitem__)
    if (
        observed.term.reduction == "mean"
        or len(guesses) == 1
        or (nearest is TermKind.SUM) == (guesses[0] is TermKind.SUM)
    ):
        return guesses[0]
    if observed.term.reduction is None:
        return nearest
    if guesses[0] is not TermKind.SUM:
        return guesses[0]
    raise depends_on_split(
        "the loss is random, and samples do not show whether it is a sum or a mean over the rows",
        "Return a mean over the rows, pass weight",
    )


def _replays(batch: Batch, triple: tuple[LossTrial, LossTrial, LossTrial], index: int) -> bool:
    """Whether the calls that gave one chunk's count give that of the others, which have other sizes."""
    if not all(Count(run.terms[index].term).can_replay(run.tape) for run in triple):
        return False
    with signals.suppress(Exception):
        return all(
            _is_near(Count(run.terms[index].term).replayed(batch.take(other.rows))[0], other.terms[index].raw_count)
            for run, other in zip(triple, (*triple[1:], triple[0]), strict=True)
        )
    return False


def _lasts(kind: TermKind, whole: Observed, first: Observed, second: Observed) -> bool:
    """Whether other values would give the term the same kind."""
    term = whole.term
    if kind is TermKind.FIXED or term.node is None:
        return True
    if term.reduction is None or (kind is not TermKind.COUNTED and Count(term).source):
        return False
    # Equal rows would pass whatever the function does with them.
    if math.isclose(first.value, second.value, rel_tol=1e-6):
        return False
    return not pools_rows(term.node.parents, _parents(first.term.node))


def _parents(node: TapeNode | None) -> Sequence[TapeNode]:
    return () if node is None else node.parents


def _distance(a: float, b: float) -> float:
    if a == b or (math.isnan(a) and math.isnan(b)):
        return 0.0
    return abs(a - b) if math.isfinite(a - b) else math.inf
