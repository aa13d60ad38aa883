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
    """A term is a sum divided by `divisor(raw)`, where the raw count adds up over rows."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._divisor = term.divisor
        #: The tensor that decides the count: a loss's target, or the sum in a divisor. None if shapes decide it.
        self.source: TapeNode | None = None
        self._class_weights: TapeNode | None = None
        node = term.node
        if term.divisor:
            self.source = _lone_sum(term.divisor) or term.divisor
        elif node and node.name in CLASS_LOSSES and term.reduction == "mean":
            target = node.args[CLASS_LOSSES[node.name]]
            if not target.value.is_floating_point():
                self.source = target
                self._class_weights = node.kwargs.get("weight")
                ignored = node.kwargs.get("ignore_index")
                self._ignored = _IGNORED if ignored is None else ignored
        self.is_of_labels = self.source is not None and not term.divisor
        #: Whether the chunks' divisors add up to the batch's, which a clamp or an epsilon prevents.
        self.adds_up = term.divisor in (None, self.source)
        bits = self.source.sources if self.source else 0
        #: The indices of the chunk's tensors that the count is made from.
        self.inputs = [index for index in range(bits.bit_length()) if bits >> index & 1]

    def weights_from_chunk(self) -> list[float] | None:
        """The weights of the classes, if they were computed from the chunk."""
        weights = self._class_weights
        return weights.value.tolist() if weights and weights.sources else None

    def can_replay(self, tape: Tape) -> bool:
        """Whether the count follows from the inputs alone, by calls that are the same for any values."""
        source = self.source
        if not (source and source.sources and source.is_cheap) or self.weights_from_chunk():
            return False
        return not source.sources & (tape.branched_on | tape.computed_with)

    def observed(self, tape: Tape) -> float:
        """The raw count of the chunk that made the term."""
        node = self._term.node
        if self.source:
            return self._raw(self.source.value)
        if node and self._term.reduction == "mean":
            return math.prod(node.parents[0].shape)
        # What is left is a sum that has been divided by a Python number.
        if 0 in tape.numbers and node and not node.value:
            return 0.0  # That number stands in for a count of zero, as in max(1, count).
        coefficient = abs(self._term.coefficient())
        return 1 / coefficient if coefficient else 0.0

    def replayed(self, chunk: Sequence[Tensor]) -> tuple[float, bool]:
        """The raw count of another chunk, and whether each of its labels counts once."""
        source = self.source
        assert source is not None
        while self.is_of_labels and source.name in _RESHAPES:
            source = source.args[0]
        tensor = replay(source, [each.detach() if each.requires_grad else each for each in chunk], {})
        raw = self._raw(tensor)
        return raw, self.is_of_labels and not self._class_weights and not source.is_ragged and raw == tensor.numel()

    def divisor(self, raw: float) -> float:
        if self.adds_up or self.source is None:
            return raw
        like = self.source.value
        dtype = torch.promote_types(like.dtype, torch.float32) if like.is_floating_point() else like.dtype
        return float(replay(self._divisor, (), {self.source: torch.full_like(like, raw, dtype=dtype)}))

    def _raw(self, tensor: Tensor) -> float:
        if not self.is_of_labels:
            return float(tensor)
        counted = tensor != self._ignored
        if self._class_weights is None:
            return int(counted.count_nonzero())
        weights = self._class_weights.value.detach()
        labels = tensor[counted].to(weights.device, torch.long)
        return float(weights[labels].sum(dtype=torch.promote_types(weights.dtype, torch.float32)))


def _lone_sum(divisor: TapeNode) -> TapeNode | None:
    """The one sum that a divisor is a function of, as in `mask.sum().clamp(min=1)`."""
    pending = [divisor]
    sums = set()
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
