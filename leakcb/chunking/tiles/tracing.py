"""Follows a tile through torch's functions, for their strides and a first idea of how far its elements spread.

Measuring alone would not do. It cannot tell how long a strip must be for a dilated kernel to show, and noise or half
precision hides a wrong stride from it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leakcb.chunking.checks.watcher import TorchCall, Watcher, copies_only_shape, tensors_in
from leakcb.chunking.nesting import Nest

_REDUCTIONS = frozenset({"mean", "sum", "std", "var", "std_mean", "var_mean", "amax", "amin", "max", "min"})


@dataclasses.dataclass(frozen=True)
class Spread:
    """How a tensor's elements relate to the tile's, along each tiled dimension and in the tile's elements."""

    #: How far apart two neighbours are.
    step: Sequence[Fraction]
    #: How much context an element needs on a side. It is the mean of both sides, and so a lower bound.
    reach: Sequence[Fraction]
    #: The function, if there is one, that made each element depend on the whole tile.
    spanned_by: str | None = None


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """What a function does along each of its trailing axes: what an element covers, and how far the next one is."""

    sizes: Sequence[int | Fraction]
    strides: Sequence[int | Fraction]
    #: The axes, counted from the end, along which an element depends on all others.
    spans: Sequence[int] = ()


class TileTrace(Watcher):
    """Notes what the functions in a block do to a tile.

    `strides` has, for each dimension, the multiple at which a tile must start for strided layers to see the same
    groups. It is updated as they are met, so that it is known even if the function then fails.
    """

    def __init__(self, dims: Sequence[int], strides: list[int], tile: Sequence[Tensor]) -> None:
        super().__init__()
        self._shape = tile[0].shape
        self._dims = [dim % len(self._shape) - len(self._shape) for dim in dims]
        self._strides = strides
        #: The spread of the result, once `finish` has been called.
        self.spread = Spread([Fraction(1)] * len(dims), [Fraction(0)] * len(dims))
        self._spreads = WeakIdKeyDictionary()
        for tensor in tile:
            self._spreads[tensor] = self.spread
        #: The furthest that padding, slicing or rolling has moved an element, as for an echo.
        self.shift = 0
        #: False if scripted code made the result, or an exported model, which calls operators directly.
        self.saw_layers = True

    def finish(self, result: Nest) -> None:
        outputs = list(result.tensors.values())
        self.saw_layers &= all(tensor in self._spreads for tensor in outputs)
        self.spread = self._spread_of(outputs) or self.spread

    def see(self, call: TorchCall) -> Any:
        self.saw_layers &= not type(call.func).__name__.startswith("OpOverload")
        operands = call.operands()
        spread = self._spread_of(operands)
        if spread is None or copies_only_shape(call.name):
            return self.run(call)
        if not operands[0].is_nested:
            # Arguments of an unexpected kind belong to another function of that name, or are torch's to refuse.
            with contextlib.suppress(ArithmeticError, AttributeError, IndexError, TypeError, ValueError):
                self.shift = max([self.shift, *_shifts(call)])
                spread = self._through(spread, call, operands[0])
        result = self.run(call)
        for tensor in tensors_in([operands[0] if call.name == "__setitem__" else result]):
            self._spreads[tensor] = spread
        return result

    def _spread_of(self, tensors: list[Tensor]) -> Spread | None:
        """The spread of something that is made from these. None if none of them comes from the tile."""
        spreads = [self._spreads[tensor] for tensor in tensors if tensor in self._spreads]
        if len(spreads) < 2:
            return spreads[0] if spreads else None
        return Spread(
            step=list(map(min, *(each.step for each in spreads))),
            reach=list(map(max, *(each.reach for each in spreads))),
            spanned_by=next((each.spanned_by for each in spreads if each.spanned_by), None),
        )

    def _through(self, spread: Spread, call: TorchCall, operand: Tensor) -> Spread:
        ndim = operand.ndim
        if call.name in _REDUCTIONS and ndim == len(self._shape):
            reduced = _each(call.argument(1, "dim", ()), 1) or range(ndim)
            if set(self._dims) <= {dim % ndim - ndim for dim in reduced if type(dim) is int}:
                return dataclasses.replace(spread, spanned_by=call.name)
        kernel = _kernel(call, operand)
        if kernel is None:
            return spread
        steps = list(spread.step)
        reaches = list(spread.reach)
        spanned_by = spread.spanned_by
        for index, axis in self._axes(operand, kernel, spread).items():
            reaches[index] += steps[index] * (kernel.sizes[axis] - kernel.strides[axis]) / 2
            steps[index] *= kernel.strides[axis]
            self._strides[index] = math.lcm(self._strides[index], steps[index].numerator)
            if axis in kernel.spans:
                spanned_by = "circular padding" if call.name == "pad" else call.name
        return Spread(steps, reaches, spanned_by)

    def _axes(self, operand: Tensor, kernel: _Kernel, spread: Spread) -> dict[int, int]:
        """Which of the kernel's axes, counted from the end, each tiled dimension has become."""
        axes = range(-min(len(kernel.sizes), operand.ndim), 0)
        if len(self._dims) > 1 and all(dim in axes for dim in self._dims):
            return dict(enumerate(self._dims))
        found: dict[int, int] = {}
        for index, dim in enumerate(self._dims):
            # The function may have moved the dimensions, so they are told by their lengths, with room for padding.
            length = self._shape[dim] / spread.step[index]
            free = [axis for axis in axes if axis not in found.values()]
            fitting = [axis for axis in free if -1 < operand.size(axis) - length < max(1, kernel.sizes[axis])]
            if fitting:
                found[index] = dim if dim in fitting else fitting[0]
            elif dim in axes and operand.ndim == len(self._shape) and operand.size(0) == self._shape[0]:
                found[index] = dim
        return found


def _kernel(call: TorchCall, operand: Tensor) -> _Kernel | None:
    """None for a function that is not known to look at neighbours."""
    name = call.name.removesuffix("_with_indices")
    argument = call.argument
    count = int(name[-2]) if name.endswith(("1d", "2d", "3d")) else max(0, operand.ndim - 2)
    if name in ("conv1d", "conv2d", "conv3d"):
        sizes = _dilated(argument(1, "weight").shape[2:], argument(5, "dilation", 1))
        return _Kernel(sizes, _each(argument(3, "stride", 1), count))
    if name.startswith("conv_transpose"):
        sizes = _dilated(argument(1, "weight").shape[2:], argument(7, "dilation", 1))
        steps = [Fraction(1, stride) for stride in _each(argument(3, "stride", 1), count)]
        return _Kernel([max(step, step + size * step - 1) for size, step in zip(sizes, steps, strict=True)], steps)
    if name.startswith(("max_pool", "avg_pool")):
        size = argument(1, "kernel_size")
        dilation = argument(4, "dilation", 1) if name.startswith("max") else 1
        return _Kernel(_dilated(_each(size, count), dilation), _each(argument(2, "stride") or size, count))
    if name == "interpolate":
        return _resampling(call, operand.shape[2:])
    if strides := _regrouping(call, operand.ndim):
        return _Kernel(strides, strides)
    ones = [1] * count
    if name == "pad" and argument(2, "mode") == "circular":
        return _Kernel(ones, ones, [-1 - index // 2 for index, width in enumerate(argument(1, "pad")) if width])
    takes_statistics = name == "group_norm" or (name == "instance_norm" and argument(5, "use_input_stats", True))
    return _Kernel(ones, ones, range(-count, 0)) if takes_statistics or name.startswith("adaptive_") else None


def _regrouping(call: TorchCall, ndim: int) -> list[Any]:
    """The strides of a function that only moves or skips elements. Empty for any other."""
    if call.name == "pixel_shuffle":
        return [Fraction(1, call.argument(1, "upscale_factor"))] * 2
    if call.name == "pixel_unshuffle":
        return [call.argument(1, "downscale_factor")] * 2
    if call.name != "__getitem__" or not isinstance(call.args[1], tuple):
        return []
    index = call.args[1]
    if index[0] is Ellipsis:
        index = index[1:]
    elif len(index) != ndim:
        return []
    return [int(each.step or 1) for each in index] if all(isinstance(each, slice) for each in index) else []


def _resampling(call: TorchCall, lengths: Sequence[int]) -> _Kernel:
    if size := call.argument(1, "size"):
        # The size is often a skip connection's, which misses a whole multiple by an element.
        pairs = zip(lengths, map(int, _each(size, len(lengths))), strict=False)
        steps = [Fraction(round(old / new)) if old > new else Fraction(1, round(new / old)) for old, new in pairs]
    else:
        factors = _each(call.argument(2, "scale_factor"), len(lengths))
        steps = [1 / Fraction(float(factor)).limit_denominator(64) for factor in factors]
    blends = call.argument(3, "mode", "nearest").endswith(("linear", "cubic"))
    sizes = [step + int(blends and step < 1) for step in steps]
    stretched = [axis for axis in range(-len(steps), 0) if steps[axis] != 1 and call.argument(4, "align_corners")]
    return _Kernel(sizes, steps, stretched)


def _shifts(call: TorchCall) -> list[int]:
    """How far a function moves elements."""
    if call.name in ("pad", "roll"):
        return [abs(int(each)) for each in _each(call.argument(1, "pad" if call.name == "pad" else "shifts"), 1)]
    if call.name not in ("__getitem__", "__setitem__"):
        return []
    slices = [each for each in _each(call.args[1], 1) if isinstance(each, slice)]
    return [max(abs(int(each.start or 0)), -int(each.stop or 0)) for each in slices]


def _each(value: Any, count: int) -> list[Any]:
    """An argument that is one value, or one for each of `count` axes, as a list."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def _dilated(sizes: Sequence[int], dilation: Any) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(sizes, _each(dilation, len(sizes)), strict=False)]
