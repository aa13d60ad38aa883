"""What a term's mean is over: as a chunk has computed it, and worked out from the labels for other rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leakcb.chunking.checks.tape import CLASS_LOSSES, Tape, TapeNode, replay
from leakcb.chunking.losses.terms import Term, is_number, operation

_IGNORED = -100
# These change no label, and often spell out the chunk's size, which would not suit other rows.
_RESHAPES = frozenset({"view", "reshape", "flatten", "contiguous"})


class Count:
    """A term is a sum divided by `finish(raw)`, where `raw` adds up over rows."""

    def __init__(self, term: Term) -> None:
        self._term = term
        #: The tensor that decides the count: a loss's target, or the sum in a divisor. None if shapes decide it.
        self.source: TapeNode | None = None
        self._weight: TapeNode | None = None
        self._ignored = _IGNORED
        node = term.node
        if term.divisor is not None:
            self.source = _lone_sum(term.divisor) or term.divisor
        elif node is not None and node.name in CLASS_LOSSES and term.reduction == "mean":
            target = node.args[CLASS_LOSSES[node.name]]
            if not target.value.is_floating_point():
                self.source, self._weight = target, node.kwargs.get("weight")
                ignored = node.kwargs.get("ignore_index")
                self._ignored = _IGNORED if ignored is None else ignored

    @property
    def is_exact_share(self) -> bool:
        """Whether the chunks' divisors add up to the batch's, which a clamp or an epsilon prevents."""
        return self._term.divisor in (None, self.source)

    def inputs(self) -> list[int]:
        """The indices of the chunk's tensors that the count is made from."""
        bits = self.source.sources if self.source else 0
        return [index for index in range(bits.bit_length()) if bits >> index & 1]

    def class_weights(self) -> list[float] | None:
        """The weights of the classes, if they were computed from the chunk."""
        return self._weight.value.tolist() if self._weight is not None and self._weight.sources else None

    def can_replay(self, tape: Tape) -> bool:
        """Whether the count follows from the inputs alone, by calls that are the same for any values."""
        source = self.source
        if source is None or not source.sources or not source.is_cheap:
            return False
        if self._weight is not None and self._weight.sources:
            return False
        return not source.sources & (tape.branched_on | tape.computed_with)

    def observed(self, tape: Tape) -> float:
        """The raw count of the chunk that made the term."""
        term = self._term
        if self.source is not None:
            return self._raw(self.source.value)
        if term.reduction == "mean":
            return math.prod(term.node.parents[0].shape)  # type: ignore[union-attr]
        if 0 in tape.numbers and term.node is not None and not term.node.value:
            return 0.0  # The divisor stands in for a count of zero, as in max(1, count).
        coefficient = abs(term.coefficient())
        return 1 / coefficient if coefficient else 0.0

    def replayed(self, chunk: Sequence[Tensor]) -> tuple[float, bool]:
        """The raw count of another chunk, and whether each of its labels counts once."""
        source = self.source
        assert source is not None
        while self._term.divisor is None and source.name in _RESHAPES:
            source = source.args[0]
        tensor = replay(source, [each.detach() if each.requires_grad else each for each in chunk], {})
        raw = self._raw(tensor)
        is_even = self._term.divisor is None and self._weight is None and not source.is_ragged
        return raw, is_even and raw == tensor.numel()

    def finish(self, raw: float) -> float:
        divisor, source = self._term.divisor, self.source
        if divisor is None or source is None or divisor is source:
            return raw
        dtype = torch.float32 if source.value.is_floating_point() else source.value.dtype
        total = torch.full_like(source.value, raw, dtype=torch.promote_types(dtype, source.value.dtype))
        return float(replay(divisor, (), {source: total}))

    def _raw(self, tensor: Tensor) -> float:
        if self._term.divisor is not None:
            return float(tensor)
        counted = tensor != self._ignored
        if self._weight is None:
            return int(counted.count_nonzero())
        weights = self._weight.value.detach()
        labels = tensor[counted].to(weights.device, torch.long)
        return float(weights[labels].sum(dtype=torch.promote_types(weights.dtype, torch.float32)))


def _lone_sum(divisor: TapeNode) -> TapeNode | None:
    """The one sum that a divisor is a function of, as in `mask.sum().clamp(min=1)`."""
    pending, sums = [divisor], set()
    while pending:
        node = pending.pop()
        parents = [each for each in node.parents if each.sources]
        # A count is also written as the number of elements less that of the padding.
        if operation(node.name) in ("sum", "count_nonzero", "sub", "rsub"):
            sums.add(node)
        elif node.func and parents and all(map(is_number, parents)):
            pending += parents
        else:
            return None
    return sums.pop() if len(sums) == 1 else None
