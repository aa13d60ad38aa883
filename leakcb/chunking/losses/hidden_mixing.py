"""Refuses losses that do not add up over chunks although a sample's value may agree with that of its parts."""

from __future__ import annotations

from collections.abc import Iterable

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.refusal import Unrepeatable, depends_on_split
from leakcb.chunking.checks.rows import mixed_rows, pools_rows
from leakcb.chunking.checks.sampling import RowSample
from leakcb.chunking.checks.tape import TapeNode, ancestors
from leakcb.chunking.checks.trials import Trials
from leakcb.chunking.losses.observing import LossTrial, divisions, observe
from leakcb.chunking.losses.terms import Term, is_number, operation, terms_of

_CURVES = frozenset({"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "exp", "pow", "square", "tanh", "sigmoid"})
_STATISTICS = frozenset({"std", "var", "median", "quantile", "max", "min", "amax", "amin", "logsumexp"})
# After these, an element's place depends on the other rows, although its value does not.
_REORDERINGS = ("sort", "argsort", "topk", "randperm", "unique", "_pack_padded")
_USE_FEATURES = "Compute the rows' values with chunked_apply(..., grad=True), and the loss from all of them"


def refuse_curves(term: Term) -> None:
    """Refuse a curved function of a mean. Rows that are alike would hide that from a comparison of values."""
    if term.node is None or not _is_trained_number(term.node):
        return
    for node in ancestors([term.node], through=_is_trained_number):
        name = operation(node.name)
        if name in _STATISTICS and not is_number(node.parents[0]):
            raise depends_on_split(f"the loss takes the {name} over all rows, which no chunk has", _USE_FEATURES)
        numbers = list(filter(_is_trained_number, node.parents))
        is_product = name in ("mul", "div") and len(numbers) > 1
        is_curve = name in _CURVES and (name != "pow" or node.argument(1, "exponent") != 1)
        are_totals = all(part.reduction or not part.node for each in numbers for part in terms_of(each))
        if numbers and are_totals and (is_product or is_curve):
            raise depends_on_split(
                f"the loss applies {name} to a mean or a sum over the rows, so the chunks' losses do not add up to it",
                _USE_FEATURES,
            )


def _is_trained_number(node: TapeNode) -> bool:
    return bool(node.sources) and is_number(node) and node.value.requires_grad


def refuse_unexplained_zero(whole: Term, part: Term) -> None:
    """Zero is the mean and the sum of zeros, so only its calls can show how such a term combines."""
    if whole.node is None or part.node is None or not _is_trained_number(whole.node):
        return
    is_pooled = pools_rows(whole.node.parents, part.node.parents)
    is_scaled_by_size = _plain_divisors(whole.node) != _plain_divisors(part.node)
    if is_pooled or is_scaled_by_size or not (whole.reduction or whole.divisor):
        raise depends_on_split(
            "a term of the loss is zero for each sampled row, and its calls do not show whether it is a mean or a sum",
            "End it with mean() or sum() over all rows' values, pass weight",
        )


def _plain_divisors(node: TapeNode) -> set[float]:
    divisors = (each.argument(1, "other") for each in divisions(node))
    return {each for each in divisors if isinstance(each, int | float)}


def refuse_mixed_elements(trials: Trials, sample: RowSample, indices: Iterable[int]) -> None:
    """Refuse a term with an element that changes with either part of the sample, and so belongs to neither.

    The shape stays the same, and with it each row's noise and rounding.
    """
    runs = []
    random_states = set()
    for rows in (sample.rows, *sample.replaced(trials.batch.rows)):
        runs += observe(trials, rows)
        random_states.add(trials.random_state)
    term_counts = {len(run.terms) for run in runs}
    if len(random_states) > 1 or len(term_counts) > 1 or trials.batch.split or not _is_in_order(runs[0]):
        return
    for index in indices:
        observed = [run.observed[index] for run in runs]
        samples = [each.sample.double() for each in observed if each.sample is not None and each.elements]
        if len(samples) < len(runs) or len({each.elements for each in observed}) > 1 or observed[0].term.is_ragged:
            continue
        base, one, other = samples
        sizes = rounding.magnitudes(base)
        margin = trials.tolerance() * sizes.clamp(min=sizes.median())
        if (rounding.differs(base, one, margin) & rounding.differs(base, other, margin)).any():
            (again,) = observe(trials, sample.rows)
            if rounding.differs(base, again.observed[index].sample, margin).any():  # type: ignore[arg-type]
                raise Unrepeatable
            raise mixed_rows(trials, "a row's loss changes when other rows of the chunk are replaced", _USE_FEATURES)


def _is_in_order(run: LossTrial) -> bool:
    """Whether each element of a term lies where its row puts it, whatever the other rows are."""
    vectors = (node for node in ancestors([run.loss]) if node.sources and len(node.shape) == 1)
    return not run.tape.computed_with and not any(node.name.startswith(_REORDERINGS) for node in vectors)
