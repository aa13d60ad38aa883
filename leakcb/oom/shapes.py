"""The shape of a tensor that was never made: the error gives only its size.

It is taken from a living tensor of that size, or else from what the usual operators would make of the tensors at hand.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from leakcb.heap import tensors
from leakcb.heap.inventory import Held
from leakcb.heap.objects import is_a
from leakcb.model.sizes import GIB, MIB
from leakcb.oom.calls import Calls, variable

Shape = tuple[int, ...]
ATTENTION, LOGITS, PAIRWISE, OTHER = "attention", "logits", "pairwise", "other"
_NUMPY_SHAPE = re.compile(r"with shape \(([\d, ]+)\)")
_MOST_OPERANDS, _MOST_CALLS = 16, 8
# No hidden layer is as wide as a vocabulary, and also this many times wider than its input.
_LEAST_CLASSES, _LEAST_WIDENING = 8000, 8
# A square matrix this large is over positions or points, and is no image.
_LEAST_SIDE = 256


class Large(NamedTuple):
    """A large tensor. `exact` is false if the shape was worked out from its size."""

    shape: Shape
    size: int
    exact: bool = True
    held: Held | None = None


def same_size(size: float, asked: int) -> bool:
    """The error gives two decimals, of a size that the allocator may have rounded up to 2 MiB."""
    return abs(size - asked) <= (0.005 * GIB if asked >= GIB else 0) + min(2 * MIB, 0.01 * asked)


def asked_for(error: BaseException, asked: int, calls: Calls, alive: Sequence[Held]) -> Large | None:
    if match := _NUMPY_SHAPE.search(str(error)):
        return Large(tuple(int(each) for each in re.findall(r"\d+", match[1])), asked)
    if twin := next((each for each in alive if same_size(each.size, asked) and each.shape), None):
        return Large(twin.shape, asked, held=twin)
    # A tensor is often copied to another precision, as logits are before the loss.
    for twin in alive:
        if any(same_size(math.prod(twin.shape) * item, asked) for item in (2, 4)):
            return Large(twin.shape, asked, held=twin)
    operands, numbers = _at_hand(calls)
    for item in dict.fromkeys((*(item for _, item in operands if item < 8), 4, 2, 8)):
        for shape in _results([shape for shape, _ in operands], numbers):
            if same_size(math.prod(shape) * item, asked):
                return Large(shape, asked, exact=False)
    return None


def kind_of(shape: Shape, weights: Sequence[Shape], calls: Calls, *, normalized: bool) -> str:
    """`weights` are the shapes of the model's parameters. `normalized` is whether a softmax has saved one like it."""
    if len(shape) < 2:
        return OTHER
    wide = [each for each in weights if len(each) == 2 and each[0] == shape[-1] >= _LEAST_CLASSES]
    feeds_a_layer = any(len(each) == 2 and each[1] == shape[-1] for each in weights)
    if any(rows >= _LEAST_WIDENING * columns for rows, columns in wide) and not feeds_a_layer and _has_loss(calls):
        return LOGITS
    operands = [each for each, _ in _at_hand(calls)[0] if each != shape and len(each) >= 2]
    lengths = {each[-2] for each in operands} | {each[1] for each in operands if len(each) == 3}
    has_weight = any(shape[-1] in each or (len(each) > 2 and each[0] == shape[1]) for each in weights)
    if len(shape) >= 3 and min(shape[-2:]) >= _LEAST_SIDE:
        is_image = any(len(each) > 2 and shape[1] in each[:2] for each in weights)
        is_square = shape[-1] == shape[-2]
        by_shape = (is_square and len(shape) > 3) or (not has_weight and (is_square or set(shape[-2:]) <= lengths))
        if not is_image and (normalized or (by_shape and shape[-2] in lengths and calls.mentions("softmax"))):
            return ATTENTION
    rows = lengths | {each[0] for each in operands}
    pairs = (pair for pair in itertools.pairwise(shape) if min(pair) >= _LEAST_SIDE and set(pair) <= rows)
    has_images = any(len(each) > 3 for each in operands)
    is_layers_output = has_weight and (len(shape) == 2 or bool(calls.forwards))
    return PAIRWISE if any(pairs) and not is_layers_output and not has_images else OTHER


def _has_loss(calls: Calls) -> bool:
    return calls.expects_backward is not False or calls.mentions("cross_entropy|CrossEntropy|logits|softmax")


def _at_hand(calls: Calls) -> tuple[list[tuple[Shape, int]], list[int]]:
    """The tensors and the whole numbers in the innermost calls, and in the modules that these belong to."""
    values: list[Any] = []
    inner: list[Any] = []
    innermost = calls.all[-_MOST_CALLS:][::-1]
    for call in (*innermost, *calls.users[-1:]):
        named = list(call.namespace.items()) if call.code.co_name == "<module>" else call.variables
        for _, value in named:
            values += value if type(value) in (tuple, list) and len(value) <= _MOST_OPERANDS else [value]
        if is_a(owner := variable(call, "self"), torch.nn.Module):
            values += [*vars(owner).get("_parameters", {}).values(), *vars(owner).values()]
            # The failed line may combine what the module's own layers have just made.
            children = list(vars(owner).get("_modules", {}).values())[:_MOST_OPERANDS]
            inner += [vars(each).get("_parameters", {}).get("weight") for each in children if each is not None]
    operands = dict.fromkeys(tensors.layout(each) for each in (*values, *inner) if is_a(each, torch.Tensor))
    numbers = dict.fromkeys(each for each in values if type(each) is int and each > 1)
    return [each for each in operands if each[0]][:_MOST_OPERANDS], list(numbers)[:_MOST_OPERANDS]


def _results(operands: list[Shape], numbers: list[int]) -> Iterator[Shape]:
    """The likeliest come first."""
    pairs = list(itertools.product(operands, repeat=2))
    for first, second in pairs:  # A product of matrices, a linear layer, or the distances between two sets.
        if len(second) > 1 and first[-1] in second[-2:]:
            yield (*first[:-1], second[-2] if first[-1] == second[-1] else second[-1])
    for first, second in pairs:
        if len(second) > 1 and first[-1] == second[-1]:  # Each row against each, by broadcasting.
            yield (*first[:-1], *second[-2:])
        if len(second) == 2:  # An embedding.
            yield (*first, second[1])
        if len(first) == len(second) > 2 and first[1] in second[:2]:  # A convolution, at a stride of 1 or 2.
            channels = second[0] if first[1] == second[1] else second[1]
            for scale in (1, 0.5, 2):
                yield (first[0], channels, *(int(side * scale) for side in first[2:]))
    for shape in operands:
        if len(shape) == 3:  # Attention with some number of heads, whichever dimension is the batch.
            for heads in numbers:
                yield (shape[0], heads, shape[1], shape[1])
                yield (shape[1], heads, shape[0], shape[0])
        if len(shape) > 3:  # Upsampling.
            for scale in (2, 4, *numbers):
                yield (*shape[:2], *(side * scale for side in shape[2:]))
