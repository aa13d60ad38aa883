"""Runs a loss on trial rows, and reads the value, the size and the count of each of its terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.tape import Tape, TapeNode, ancestors, leaf
from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.checks.watcher import TorchCall
from leakcb.chunking.losses.counts import Count
from leakcb.chunking.losses.terms import Term, checked_loss, is_number, operation, terms_of
from leakcb.chunking.nesting import is_dense

_KEPT_ELEMENTS = 4096


class _SamplingTape(Tape):
    """Also keeps some of the elements that each single number was reduced from."""

    def __init__(self, chunk: Sequence[Tensor]) -> None:
        super().__init__(chunk)
        self.elements: dict[TapeNode | None, Tensor] = {}

    def record(self, node: TapeNode, tensor: Tensor, call: TorchCall) -> None:
        super().record(node, tensor, call)
        if node.value is None or not node.sources or not call.args:
            return
        operand = call.args[0]
        if isinstance(operand, Tensor) and is_dense(operand) and operand.is_floating_point() and not operand.is_meta:
            step = operand.numel() // _KEPT_ELEMENTS | 1  # An odd step does not keep to one column of the usual widths.
            self.elements[node] = operand.detach().flatten()[::step].clone()


class ObservedTerm:
    """One term of one trial."""

    def __init__(self, term: Term, value: float, rows: Sequence[int], tape: _SamplingTape) -> None:
        self.term = term
        self.value = value
        self.rows = rows
        self.tape = tape
        self.count = Count(term)
        self.coefficient = term.coefficient()
        node = term.node
        self.raw_count = self.count.observed(tape) if node and (term.divisor or term.reduction) else 0.0
        #: How many elements were reduced, and some of them.
        self.elements = 0
        self.sample = tape.elements.get(node)
        #: The term's value if none of its elements cancelled, and if each were one. Rounding is relative to these.
        self.size = abs(value) if math.isfinite(value) else 0.0
        self.unit = abs(self.coefficient) if node else 1.0
        if node is None or not term.reduction:
            return
        self.elements = math.prod(node.parents[0].shape)
        if term.reduction == "sum":
            divisor = abs(float(term.divisor.value)) if term.divisor else 1
            self.unit *= self.elements / (divisor or 1)
        if self.sample is not None and self.elements and operation(node.name) in ("sum", "mean"):
            typical = float(rounding.magnitudes(self.sample.float()).mean())
            self.size = max(self.size, typical * self.unit)

    @functools.cached_property
    def normalizers(self) -> list[float]:
        """The sums and means of the inputs that its elements were divided by, as in `mask / mask.mean()`."""
        if not (self.term.node and self.term.reduction):
            return []
        quotients = [each for each in divisions(self.term.node) if not is_number(each)]
        divisors = [each.argument(1, "other") for each in quotients]
        return [float(each.value) for each in divisors if _is_total_of_inputs(each)]


class LossTrial:
    """One trial of the loss."""

    def __init__(self, trial: Trial, rows: Sequence[int]) -> None:
        loss = checked_loss(trial.result)
        trial.result = None
        self.trial = trial
        self.rows = rows
        self.tape = trial.watcher
        self.loss = self.tape.node_of(loss)
        self.value = 0.0 if loss.is_meta else float(loss.detach().real)
        self.terms = [Term(self.loss)] if loss.is_meta or loss.is_complex() else terms_of(self.loss)
        with torch.no_grad():
            values = [self.value] if len(self.terms) == 1 else [float(term.value()) for term in self.terms]
        self.observed = [ObservedTerm(*pair, rows, self.tape) for pair in zip(self.terms, values, strict=True)]

    def merge_terms(self) -> None:
        """Take the whole loss for one term, of which nothing is known."""
        self.loss = leaf("", self.loss.shape, value=self.loss.value)
        merged = ObservedTerm(Term(self.loss), self.value, self.rows, self.tape)
        merged.size = sum(each.size for each in self.observed)
        merged.unit = sum(each.unit for each in self.observed)
        self.observed = [merged]


def observe(trials: Trials, *chunks: Sequence[int]) -> list[LossTrial]:
    """Run the loss on each of these chunks, in one series."""
    runs = []
    with trials.series():
        for rows in chunks:
            trial = trials.run(rows, _SamplingTape)
            trials.refuse_what_was_seen()
            runs.append(LossTrial(trial, rows))
    return runs


def divisions(node: TapeNode) -> list[TapeNode]:
    """The divisions that led to a node."""
    return [each for each in ancestors([node]) if operation(each.name) == "div"]


def _is_total_of_inputs(value: Any) -> bool:
    if not (isinstance(value, TapeNode) and value.sources and value.is_cheap and not value.shape):
        return False
    reductions = (each for each in ancestors([value]) if not each.shape and each.parents and each.parents[0].shape)
    return any(operation(each.name) in ("sum", "mean") for each in reductions)
