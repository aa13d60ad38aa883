"""Runs a loss on trial rows, and reads its terms."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks.refusal import Unrepeatable, depends_on_split
from leakcb.chunking.checks.rows import mixed_rows, pools_rows
from leakcb.chunking.checks.sampling import Sample, replaced
from leakcb.chunking.checks.tape import Tape, TapeNode, ancestors
from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.losses.counts import Count
from leakcb.chunking.losses.terms import Term, is_number, operation, terms_of

_KEPT_ELEMENTS = 4096
_CURVES = frozenset({"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "exp", "pow", "square", "tanh", "sigmoid"})
_STATISTICS = frozenset({"std", "var", "median", "quantile", "max", "min", "amax", "amin", "logsumexp"})
# After these, an element's place depends on the other rows, although its value does not.
_REORDERINGS = ("sort", "argsort", "topk", "randperm", "unique", "_pack_padded")
USE_FEATURES = "Compute the rows' values with chunked_apply(..., grad=True), and the loss from all of them"


class _SamplingTape(Tape):
    """Also keeps some of the elements that each single number was reduced from."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.elements: dict[TapeNode, Tensor] = {}

    def on_number(self, node: TapeNode, operand: Any) -> None:
        is_dense = isinstance(operand, Tensor) and operand.layout == torch.strided and not operand.is_nested
        if node.sources and is_dense and operand.is_floating_point() and not operand.is_meta:
            # An odd step does not keep to one column of the usual widths.
            self.elements[node] = operand.detach().flatten()[:: operand.numel() // _KEPT_ELEMENTS | 1].clone()


@dataclasses.dataclass
class Observed:
    """One term of one trial."""

    term: Term
    value: float
    coefficient: float = 1.0
    raw_count: float = 0.0
    #: How many elements were reduced, and some of them.
    elements: int = 0
    sample: Tensor | None = None
    #: The term's value if none of its elements cancelled, and if each were one.
    size: float = 0.0
    unit: float = 1.0
    is_from_rows: bool = True
    #: The sums and means of the inputs that its elements were divided by, as in `mask / mask.mean()`.
    normalizers: Sequence[float] = ()


class LossTrial:
    """One trial of the loss."""

    def __init__(self, trials: Trials, trial: Trial, rows: Sequence[int]) -> None:
        loss, trial.result = checked_loss(trial.result), None
        self.trial, self.rows, self.tape = trial, rows, trial.mode
        self._loss = self.tape.node_of(loss)
        self._has_columns = bool(trials.batch.split)
        self.value = 0.0 if loss.is_meta else float(loss.detach().real)
        self.parts = [Term(self._loss)] if loss.is_meta or loss.is_complex() else terms_of(self._loss)
        self.terms = [self._observed(term) for term in self.parts]
        #: Whether `terms` still has an entry for each of `parts`.
        self.is_apart = True
        self.is_random = False

    def merge_terms(self) -> None:
        """Take the whole loss for one term, of which nothing is known."""
        size = sum(each.size for each in self.terms)
        unit = sum(each.unit for each in self.terms)
        unknown = TapeNode(self._loss.value)
        unknown.value = self._loss.value
        self.terms, self.is_apart = [Observed(Term(unknown), self.value, size=size, unit=unit)], False

    def is_in_order(self) -> bool:
        """Whether each element of a term lies where its row puts it, whatever the other rows are."""
        if self.tape.computed_with or self._has_columns:
            return False
        made = (node for node in ancestors([self._loss]) if node.sources)
        return not any(node.name.startswith(_REORDERINGS) and len(node.shape) == 1 for node in made)

    def _observed(self, term: Term) -> Observed:
        node = term.node
        if len(self.parts) == 1:
            value = self.value
        else:
            with torch.no_grad():
                value = float(term.value())
        observed = Observed(term, value, term.coefficient(), size=abs(value) if math.isfinite(value) else 0.0)
        if node is None:
            observed.is_from_rows = term.divisor is not None
            return observed
        # What is made from a list, or by scripted code, bears no mark of the rows.
        observed.is_from_rows = bool(node.sources) or self._has_columns or not self._loss.sources
        observed.unit = abs(observed.coefficient)
        if term.divisor is not None or term.reduction:
            observed.raw_count = Count(term).observed(self.tape)
        if term.reduction:
            self._add_elements(observed, node)
            observed.normalizers = _normalizers(node)
        return observed

    def _add_elements(self, observed: Observed, node: TapeNode) -> None:
        term, sample = observed.term, self.tape.elements.get(node)
        observed.elements, observed.sample = math.prod(node.parents[0].shape), sample
        if term.reduction == "sum":
            divisor = abs(float(term.divisor.value)) if term.divisor else 1
            observed.unit *= observed.elements / (divisor or 1)
        if sample is not None and operation(node.name) in ("sum", "mean") and sample.numel():
            typical = float(sample.float().abs().nan_to_num(0, 0).mean())
            observed.size = max(observed.size, typical * observed.unit)


def _normalizers(node: TapeNode) -> list[float]:
    quotients = (each for each in ancestors([node]) if operation(each.name) == "div" and not is_number(each))
    divisors = (each.argument(1, "other") for each in quotients)
    return [float(each.value) for each in divisors if _is_total_of_inputs(each)]


def _is_total_of_inputs(value: Any) -> bool:
    if not (isinstance(value, TapeNode) and value.sources and value.is_cheap and not value.shape):
        return False
    numbers = (each for each in ancestors([value]) if not each.shape and each.parents and each.parents[0].shape)
    return any(operation(each.name) in ("sum", "mean") for each in numbers)


def checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_fn returned a {type(loss).__name__}; return the loss as a tensor")
    if loss.numel() != 1:
        raise ValueError(f"loss_fn returned a tensor of shape {tuple(loss.shape)}; return its mean or its sum")
    return loss


def observe(trials: Trials, *chunks: Sequence[int]) -> list[LossTrial]:
    runs = []
    with trials.series():
        for rows in chunks:
            trial = trials.run(rows, _SamplingTape)
            trials.refuse_what_was_seen(trial)
            runs.append(LossTrial(trials, trial, rows))
    for run in runs:
        run.is_random = trials.is_random
    return runs


def refuse_curves(term: Term) -> None:
    """Refuse a curved function of a mean. Alike rows would hide that from a comparison of values."""
    pending = [term.node] if term.node and _is_trained_number(term.node) else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        name, inner = operation(node.name), list(filter(_is_trained_number, node.parents))
        if name in _STATISTICS and not is_number(node.parents[0]):
            raise depends_on_split(f"the loss takes the {name} over all rows, which no chunk has", USE_FEATURES)
        is_product = name in ("mul", "div") and len(inner) > 1
        is_curve = name in _CURVES and (name != "pow" or node.argument(1, "exponent") != 1)
        is_of_totals = all(part.reduction or not part.node for each in inner for part in terms_of(each))
        if inner and is_of_totals and (is_product or is_curve):
            raise depends_on_split(
                f"the loss applies {name} to a mean or a sum over the rows, so the chunks' losses do not add up to it",
                USE_FEATURES,
            )
        pending += set(inner) - seen
        seen.update(inner)


def _is_trained_number(node: TapeNode) -> bool:
    return bool(node.sources) and is_number(node) and node.value.requires_grad


def refuse_unexplained_zero(whole: Term, part: Term) -> None:
    """Zero is the mean and the sum of zeros, so only its calls can show how such a term combines."""
    if whole.node is None or part.node is None or not _is_trained_number(whole.node):
        return
    is_pooled = pools_rows(whole.node.parents, part.node.parents)
    is_scaled = _plain_divisors(whole.node) != _plain_divisors(part.node)
    if (whole.reduction or whole.divisor) and not is_pooled and not is_scaled:
        return
    raise depends_on_split(
        "a term of the loss is zero for each sampled row, and its calls do not show whether it is a mean or a sum",
        "End it with mean() or sum() over all rows' values, pass weight",
    )


def _plain_divisors(node: TapeNode) -> set[float]:
    divisors = (each.argument(1, "other") for each in ancestors([node]) if operation(each.name) == "div")
    return {each for each in divisors if isinstance(each, int | float)}


def refuse_mixing(trials: Trials, sample: Sample, indices: Iterable[int]) -> None:
    """Refuse a term with an element that changes with either part of the sample, and so belongs to neither.

    The shape stays the same, and with it each row's noise and rounding.
    """
    runs, states = [], []
    for rows in (sample.rows, *replaced(trials.batch, sample)):
        runs += observe(trials, rows)
        states.append(trials.random_state)
    if states.count(states[0]) < len(states) or len({len(run.terms) for run in runs}) > 1 or not runs[0].is_in_order():
        return
    for index in indices:
        observed = [run.terms[index] for run in runs]
        samples = [each.sample.double() for each in observed if each.sample is not None and each.elements]
        if len(samples) < len(runs) or len({each.elements for each in observed}) > 1:
            continue
        if observed[0].term.node.is_ragged:  # type: ignore[union-attr]
            continue
        base, *others = samples
        margin = trials.tolerance() * base.abs().nan_to_num(0, 0).clamp(min=float(base.abs().nan_to_num(0, 0).median()))
        changed = [(base - other).abs() > margin for other in others]
        if (changed[0] & changed[1]).any():
            (again,) = observe(trials, sample.rows)
            if ((base - again.terms[index].sample).abs() > margin).any():  # type: ignore[operator]
                raise Unrepeatable
            raise mixed_rows(trials, "a row's loss changes when other rows of the chunk are replaced", USE_FEATURES)
