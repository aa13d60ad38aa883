"""Takes a loss apart into the terms that it adds up, such as a cross entropy, a mean and a weight penalty."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from leakcb.chunking.checks.tape import CLASS_LOSSES, Tape, TapeNode

_SAME_VALUE = frozenset(
    {"to", "float", "double", "half", "bfloat16", "type", "type_as", "cpu", "cuda", "clone", "contiguous", "positive"}
    | {"view", "view_as", "reshape", "squeeze", "unsqueeze", "flatten", "getitem"}
)
_LOSSES = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div", *CLASS_LOSSES})
_SYNONYMS = {
    **dict.fromkeys(["radd", "iadd"], "add"),
    **dict.fromkeys(["subtract", "isub"], "sub"),
    **dict.fromkeys(["multiply", "rmul", "imul"], "mul"),
    **dict.fromkeys(["truediv", "true_divide", "divide", "idiv", "itruediv"], "div"),
    "negative": "neg",
    "nansum": "sum",
}


class Term(NamedTuple):
    """`node * factor * scales / divisor`. Without a node it is a plain number."""

    node: TapeNode | None
    factor: float = 1.0
    #: Single numbers that do not come from the rows, each with 1 to multiply by it or -1 to divide.
    scales: tuple[tuple[TapeNode, int], ...] = ()
    #: A count that comes from the rows, such as a mask's sum.
    divisor: TapeNode | None = None
    is_detached: bool = False

    @property
    def reduction(self) -> str | None:
        """`mean` or `sum`, if the node is known to be one."""
        return None if self.node is None else _reduction(self.node)

    @property
    def is_ragged(self) -> bool:
        return self.node is not None and self.node.is_ragged

    def coefficient(self) -> float:
        """What the node is multiplied by, apart from the divisor."""
        product = self.factor
        for scale, power in self.scales:
            number = float(scale.value.detach())
            product *= number**power if number else 0.0
        return product

    def value(self, stand_in: Tensor | None = None) -> Any:
        """The term, with its graph. A `stand_in` replaces the node and the divisor."""
        result: Any = stand_in
        if stand_in is None:
            result = self.node.value.reshape(()) if self.node else 1.0
            if self.divisor:
                result = result / self.divisor.value.reshape(())
        for scale, power in self.scales:
            number = scale.value.reshape(())
            result = result * number if power > 0 else result / number
        result = result * self.factor
        return result.detach() if self.is_detached and isinstance(result, Tensor) else result


def checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_fn returned a {type(loss).__name__}; return the loss as a tensor")
    if loss.numel() != 1:
        raise ValueError(f"loss_fn returned a tensor of shape {tuple(loss.shape)}; return its mean or its sum")
    return loss


def terms_of(loss: TapeNode) -> list[Term]:
    """The terms, in an order that is the same for each chunk."""
    terms = []
    pending = [Term(loss)]
    while pending:
        term = pending.pop()
        node = term.node
        # What does not come from the rows is one term, however many weights it adds up.
        parts = _parts(term, node) if node and (node.sources or not loss.sources) else None
        if parts:
            pending += reversed(parts)
        else:
            terms.append(term)
    return terms


def form_of(terms: list[Term], tape: Tape) -> tuple[Any, bool]:
    """What the terms look like, and whether Python has read values. Equal for chunks that combine in one way."""
    looks = [(term.node and term.node.name, term.reduction, term.divisor is None, term.is_ragged) for term in terms]
    return tuple(looks), bool(tape.computed_with)


@functools.cache
def operation(name: str) -> str:
    """One name for a function, its operator and its in-place form."""
    name = name.strip("_")
    return _SYNONYMS.get(name, name)


def is_number(value: Any) -> bool:
    if isinstance(value, TapeNode):
        return value.value is not None and math.prod(value.shape) == 1
    return isinstance(value, int | float)


def _parts(term: Term, node: TapeNode) -> list[Term] | None:
    """The terms that this one is the sum of. None if its node is no linear function of single numbers."""
    name = operation(node.name)
    if not node.args or node.kwargs.get("rounding_mode"):
        return None
    first = node.args[0]
    if name in ("sum", "mean") and isinstance(first, TapeNode) and first.name == "stack":
        factor = 1 if name == "sum" else 1 / len(first.parents)
        return [_with(term, each, factor) for each in first.parents] if all(map(is_number, first.parents)) else None
    if not is_number(first) or (name != "detach" and _has_own_backward(node)):
        return None
    if name in ("sum", "mean"):
        # A row's own value may be a single number too, where the chunk has one row.
        return [_with(term, first)] if not first.shape and first.func else None
    if name in _SAME_VALUE:
        return [_with(term, first)] if node.value.is_floating_point() else None
    if name == "detach":
        return [_with(term, first)._replace(is_detached=True)]
    if name == "neg":
        return [_with(term, first, -1)]
    second = node.argument(1, "other")
    if not is_number(second):
        return None
    alpha = node.kwargs.get("alpha", 1)
    if name in ("add", "sub"):
        return [_with(term, first), _with(term, second, alpha if name == "add" else -alpha)]
    if name == "rsub":
        return [_with(term, first, -alpha), _with(term, second)]
    if name == "mul":
        return _scaled(term, first, second, 1) or _scaled(term, second, first, 1)
    if name == "div":
        return _scaled(term, first, second, -1) or _divided(term, first, second)
    return None


def _with(term: Term, operand: Any, factor: float = 1) -> Term:
    """The term, with `operand * factor` in the place of its node."""
    if isinstance(operand, TapeNode):
        return term._replace(node=operand, factor=term.factor * factor)
    return term._replace(node=None, factor=term.factor * factor * operand)


def _scaled(term: Term, operand: Any, scale: Any, power: int) -> list[Term] | None:
    if not isinstance(scale, TapeNode):
        return [_with(term, operand, scale**power if scale or power > 0 else math.inf)]
    if scale.sources or not (isinstance(operand, TapeNode) and operand.sources):
        return None
    return [_with(term, operand)._replace(scales=(*term.scales, (scale, power)))]


def _divided(term: Term, operand: Any, divisor: Any) -> list[Term] | None:
    if term.divisor is not None or divisor.value.requires_grad:
        return None
    return [_with(term, operand)._replace(divisor=divisor)]


def _has_own_backward(node: TapeNode) -> bool:
    """Whether the node's gradient is not that of its function: it was made in a custom one, or under `no_grad`."""
    has_trained_parent = any(is_number(each) and each.value.requires_grad for each in node.parents)
    return isinstance(node.value.grad_fn, BackwardCFunction) or node.value.requires_grad != has_trained_parent


def _reduction(node: TapeNode) -> str | None:
    name = operation(node.name)
    if name in ("sum", "mean"):
        return name
    if name not in _LOSSES and not name.endswith("_loss"):
        return None
    options = node.kwargs
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    # With weights, these two divide by the weights' sum.
    if is_legacy or (name in ("mse_loss", "l1_loss") and options.get("weight") is not None):
        return None
    return {"mean": "mean", "batchmean": "mean", "sum": "sum"}.get(options.get("reduction", ""))


def zero_with_graph(node: TapeNode) -> Tensor:
    """Zero, for a mean over nothing. It keeps the graph, since DDP waits for each weight's gradient."""
    if node.grad_fn is not None:
        # Classes of weight zero make the loss's own gradient 0/0.
        node.grad_fn.register_hook(lambda grads, _: tuple(g if g is None else torch.zeros_like(g) for g in grads))
    return torch.nan_to_num(node.value.reshape(()), 0, 0, 0) * 0
