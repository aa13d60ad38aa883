"""Finds out from samples how each term of a loss combines over chunks, or refuses the loss."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from leakcb.chunking import columns
from leakcb.chunking.checks.refusal import Refusal, Unrepeatable, depends_on_split
from leakcb.chunking.checks.rows import mixed_rows
from leakcb.chunking.checks.sampling import RowSample
from leakcb.chunking.checks.verify import CheckResult, SplitCheck
from leakcb.chunking.losses.combining import SplitTerm, TermKind
from leakcb.chunking.losses.hidden_mixing import refuse_curves, refuse_mixed_elements, refuse_unexplained_zero
from leakcb.chunking.losses.observing import LossTrial, observe
from leakcb.chunking.losses.terms import form_of

# Below this share of the tolerance, a loss's elements are taken for the rounding errors of numbers near one.
_FLOOR = 1e-2
# Where rounding or noise may hide this share of a term, its elements are looked at too.
_BLURRED = 1e-3
# They are also looked at if the parts miss by more than this share of the tolerance, which rounding seldom does.
# The errors of rows that mix may have cancelled by chance.
_USUAL_ROUNDING = 1 / 32


@dataclasses.dataclass(frozen=True)
class LossPlan:
    """It holds no tensor, since it is remembered from call to call."""

    kinds: Sequence[TermKind] = (TermKind.MEAN,)
    #: What the terms looked like. None if the loss is taken for one term, whatever it adds up.
    form: tuple[Any, ...] | None = None
    #: Whether the counts follow from the inputs. Otherwise only a pass through the function gives them.
    replays: bool = True


class LossCheck(SplitCheck):
    """Its result's value is a `LossPlan`."""

    # Over one label and some padding, a mean and a sum are the same.
    ordinary_rows = 6
    #: The caller's count for some rows, if there is one. The loss must then be a mean over it.
    weigh: Callable[[Sequence[int]], float] | None = None

    def at_one_size(self, sample: RowSample) -> CheckResult:
        (run,) = observe(self.trials, sample.rows)
        if self.weigh:
            return CheckResult()
        if sample.first:
            refuse_mixed_elements(self.trials, sample, range(len(run.terms)))
        kinds = []
        for each in run.observed:
            kinds.append(self._likely_kinds(SplitTerm(each, each, each), run)[0])
            if each.term.reduction == "sum" and not each.term.divisor and kinds[-1] is not TermKind.FIXED:
                raise depends_on_split(
                    "loss_fn runs at only one chunk size, so it is not known whether its sum is divided by the rows",
                    "Return a mean, pass weight",
                )
        return CheckResult(LossPlan(kinds, form_of(run.terms, run.tape), replays=False))

    def across_sizes(self, chosen: list[RowSample]) -> CheckResult:
        triples = [self._observe_split(sample) for sample in chosen]
        runs = [run for triple in triples for run in triple]
        forms = {form_of(run.terms, run.tape) for run in runs}
        # A loop over the rows makes a term of each, and `weight` speaks of the whole loss.
        form = forms.pop() if len(forms) == 1 and not self.weigh else None
        if form is None:
            for run in runs:
                run.merge_terms()
                run.observed[0].raw_count = self.weigh(run.rows) if self.weigh else 0.0
        kinds = []
        replays = True
        lasts = bool(form or self.weigh) and math.isfinite(runs[0].value)
        for index in range(len(runs[0].observed)):
            splits = [SplitTerm(*(run.observed[index] for run in triple)) for triple in triples]
            parts = [index] if form else range(len(runs[0].terms))
            kind = self._kind(splits, runs[0], chosen[0], parts)
            kinds.append(kind)
            if form:
                lasts = lasts and splits[0].speaks_for_other_data(kind)
            if kind is TermKind.COUNTED:
                replays = replays and all(split.replays(self.batch) for split in splits)
        return CheckResult(LossPlan(kinds, form, replays), lasts)

    def _observe_split(self, sample: RowSample) -> list[LossTrial]:
        (whole,) = observe(self.trials, sample.rows)
        first, second = observe(self.trials, sample.first, sample.second)
        self.trials.refuse_prefixes(whole.trial, second.trial)
        return [whole, first, second]

    def _kind(self, splits: list[SplitTerm], run: LossTrial, sample: RowSample, parts: Sequence[int]) -> TermKind:
        """The kind of one term. `run` is the trial of `sample`, and `parts` say which of its terms this one covers."""
        trials = self.trials
        # A divisor that Python has computed shows only in a sample whose parts differ in it.
        split = max(splits, key=SplitTerm.is_divided_by_size)
        whole = split.whole
        refuse_curves(whole.term)
        if whole.term.node is None and whole.term.divisor:
            return TermKind.COUNTED  # This is an epsilon over a count, which has no gradient.
        if self.weigh:
            _require_additive_weights(splits)
        elif not any(observed.size for each in splits for observed in each):
            refuse_unexplained_zero(whole.term, split.first.term)
        likely = self._likely_kinds(split, run)
        # A new model's rows have nearly the same loss, so values that agree prove less than weights that do.
        possible = [kind for kind in likely if trials.is_random or all(each.keeps_weights(kind) for each in splits)]
        tolerance = trials.tolerance()
        fits_closely = _first_that_fits(possible, splits, tolerance * _USUAL_ROUNDING)
        is_sharp = fits_closely and tolerance * whole.size <= _BLURRED * abs(whole.value)
        if not is_sharp and not self.weigh and split.has_elements_by_rows(1):
            refuse_mixed_elements(trials, sample, parts)
        kind = _first_that_fits(possible, splits, tolerance) or _first_that_fits(possible, splits, tolerance, _FLOOR)
        if kind:
            return kind
        (again,) = observe(trials, run.rows)
        if abs(again.value - run.value) > tolerance * whole.size:
            raise Unrepeatable
        compares_pairs = whole.elements and split.has_elements_by_rows(2)
        if trials.is_random and not compares_pairs:
            return _kind_under_noise(likely, splits)
        raise self._refusal(max(splits, key=lambda each: each.miss(likely[0])), is_lone=len(run.observed) == 1)

    def _likely_kinds(self, split: SplitTerm, run: LossTrial) -> list[TermKind]:
        """The kinds that a term may be of. The first is the one that its calls speak for."""
        batch = self.batch
        term = split.whole.term
        if self.weigh:
            return [TermKind.COUNTED]
        # What is made from a list, or by scripted code, bears no mark of the rows.
        is_from_rows = (term.node.sources or batch.split or not run.loss.sources) if term.node else term.divisor
        if not is_from_rows:
            return [TermKind.FIXED, TermKind.MEAN, TermKind.SUM]
        is_divided = split.is_divided_by_size()
        if not term.divisor:
            if term.reduction == "sum" and not is_divided and split.whole.elements != split.first.elements:
                return [TermKind.SUM, TermKind.MEAN]
            if term.reduction is None:
                return [TermKind.MEAN, TermKind.SUM]
        # Numbers that have passed through Python may set a length or a divisor, and no tape can follow them there.
        has_numbers = any(columns.has_numbers(batch.columns[path]) for path in batch.split)
        is_set_in_python = (split.whole.tape.computed_with or has_numbers) and (is_divided or term.reduction == "mean")
        if split.whole.count.source or term.is_ragged or is_set_in_python:
            return [TermKind.COUNTED, TermKind.MEAN, TermKind.SUM]
        return [TermKind.MEAN, TermKind.SUM, TermKind.COUNTED]

    def _refusal(self, split: SplitTerm, is_lone: bool) -> Refusal:
        whole, first, second = split
        problem = (
            f"{'the loss' if is_lone else 'a term of the loss'} is {whole.value:.6g} for {len(whole.rows)} rows, "
            f"and {first.value:.6g} and {second.value:.6g} for their two parts"
        )
        if self.weigh:
            return depends_on_split(
                f"{problem}, which is not their mean by weight",
                "Make weight return the count that the loss's mean is over, or leave it out",
            )
        return mixed_rows(
            self.trials,
            f"{problem}, which is neither their mean nor their sum",
            "If the loss is a mean over some count, pass weight. If it compares rows, as a contrastive loss does, "
            "compute their features with chunked_apply(..., grad=True) and the loss from all of them",
        )


def _first_that_fits(
    kinds: list[TermKind], splits: list[SplitTerm], tolerance: float, floor: float = 0
) -> TermKind | None:
    margins = [tolerance * max(each.size + floor * each.unit for each in split) for split in splits]
    for kind in kinds:
        if all(split.miss(kind) <= margin for split, margin in zip(splits, margins, strict=True)):
            return kind
    return None


def _require_additive_weights(splits: list[SplitTerm]) -> None:
    for split in splits:
        if not split.counts_add_up():
            whole, first, second = (each.raw_count for each in split)
            raise Refusal(
                f"the chunks' weights add up to {(first + second) / whole if whole else math.inf:.3g} times the "
                "batch's; weight must return a count or a sum over the chunk's rows"
            )


def _kind_under_noise(likely: list[TermKind], splits: list[SplitTerm]) -> TermKind:
    """Noise blurs the values, but a sum is still about twice a mean."""
    nearest = min(likely, key=lambda kind: sum(split.miss(kind) for split in splits))
    looks_like_a_sum = nearest is TermKind.SUM
    if looks_like_a_sum and splits[0].whole.term.reduction is None:
        return nearest
    if likely[0] is TermKind.SUM and not looks_like_a_sum:
        raise depends_on_split(
            "the loss is random, and samples do not show whether it is a sum or a mean over the rows",
            "Return a mean over the rows, pass weight",
        )
    return likely[0]
