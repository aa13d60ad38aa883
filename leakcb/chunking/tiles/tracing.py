"""Follows a tile through torch's functions, for their strides and a first idea of how far its elements spread."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leakcb.chunking.checks.watcher import Runner, Watcher, tensors_in
from leakcb.chunking.nesting import Nest

_REDUCTIONS = frozenset({"mean", "sum", "std", "var", "std_mean", "var_mean", "amax", "amin", "max", "min"})


@dataclasses.dataclass(frozen=True)
class Spread:
    """How a tensor's elements relate to the chunk's, along each split dimension and in the chunk's elements."""

    #: How far apart two neighbours are.
    step: tuple[Fraction, ...]
    #: How much context an element needs on a side. It is the mean of both sides, and so a lower bound.
    reach: tuple[Fraction, ...]
    #: The function, if there is one, that made each element depend on the whole chunk.
    spanned_by: str | None = None


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """What a function does along each of its trailing axes: what an element covers, and how far the next one is."""

    sizes: Sequence[int | Fraction]
    strides: Sequence[int | Fraction]
    #: The axes, counted from the end, along which an element depends on all others.
    spans: Sequence[int] = ()


class Trace(Watcher):
    """Notes what the functions in a block do to `chunk`, a tile. `run` runs each of them."""

    def __init__(self, dims: Sequence[int], chunk: Sequence[Tensor], run: Runner) -> None:
        super().__init__(run)
        self._shape = tuple(chunk[0].shape)
        self._dims = [dim % len(self._shape) - len(self._shape) for dim in dims]
        self._start = Spread((Fraction(1),) * len(dims), (Fraction(0),) * len(dims))
        self._spreads = WeakIdKeyDictionary()
        for tensor in chunk:
            self._spreads[tensor] = self._start
        #: Along each dimension, the multiple at which a piece must start for strided layers to see the same groups.
        self.strides = [1] * len(dims)
        #: The furthest that padding, slicing or rolling has moved an element, as for an echo.
        self.shift = 0
        self._met_operators = False

    def has_seen(self, result: Any) -> bool:
        """False if scripted code made the result, or an exported model, which calls operators directly."""
        return not self._met_operators and all(tensor in self._spreads for tensor in Nest(result).tensors.values())

    def spread_of(self, result: Any) -> Spread:
        tensors = Nest(result).tensors.values()
        return _merged([self._spreads[tensor] for tensor in tensors if tensor in self._spreads] or [self._start])

    def see(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def argument(position: int, keyword: str, default: Any = None) -> Any:
            value = args[position] if position < len(args) else kwargs.get(keyword)
            return default if value is None or (isinstance(value, tuple | list) and not value) else value

        self._met_operators |= type(func).__name__.startswith("OpOverload")
        operands = list(tensors_in((*args, *kwargs.values())))
        known = [self._spreads[tensor] for tensor in operands if tensor in self._spreads]
        spread = _merged(known) if known else None
        if name.startswith("new_") or name.endswith("_like"):
            spread = None
        # This comes before the call, so that the stride is known even if the chunk's size does not suit it.
        if spread and not operands[0].is_nested:
            # Arguments of an unexpected kind belong to another function of that name, or are torch's to refuse.
            with contextlib.suppress(ArithmeticError, AttributeError, IndexError, TypeError, ValueError):
                self.shift = max([self.shift, *_shifts(name, argument)])
                spread = self._through(spread, name, operands[0], argument)
        result = self.run(func, name, args, kwargs)
        results = [args[0]] if name == "__setitem__" else list(tensors_in((result,)))
        for tensor in results if spread else ():
            self._spreads[tensor] = spread
        return result

    def _through(self, spread: Spread, name: str, operand: Tensor, argument: Callable[..., Any]) -> Spread:
        if name in _REDUCTIONS and operand.ndim == len(self._shape):
            over = argument(1, "dim", range(operand.ndim))
            over = [over] if type(over) is int else over if isinstance(over, Sequence) else []
            if {dim % operand.ndim for dim in self._dims} <= {dim % operand.ndim for dim in over if type(dim) is int}:
                return dataclasses.replace(spread, spanned_by=name)
        kernel = _kernel(name, operand, argument)
        if kernel is None:
            return spread
        steps, reaches, spanned_by = list(spread.step), list(spread.reach), spread.spanned_by
        for index, axis in self._axes(operand, kernel, spread).items():
            reaches[index] += steps[index] * (kernel.sizes[axis] - kernel.strides[axis]) / 2
            steps[index] *= kernel.strides[axis]
            self.strides[index] = math.lcm(self.strides[index], steps[index].numerator)
            if axis in kernel.spans:
                spanned_by = "circular padding" if name == "pad" else name
        return Spread(tuple(steps), tuple(reaches), spanned_by)

    def _axes(self, operand: Tensor, kernel: _Kernel, spread: Spread) -> dict[int, int]:
        """Which of the kernel's axes, counted from the end, each split dimension has become."""
        axes = range(-min(len(kernel.sizes), operand.ndim), 0)
        if not axes:
            return {}
        if len(self._dims) > 1 and all(dim in axes for dim in self._dims):
            return dict(enumerate(self._dims))
        found: dict[int, int] = {}
        for index, dim in enumerate(self._dims):
            # The function may have moved the dimensions, so they are told by their lengths, with room for padding.
            length = self._shape[dim] / spread.step[index]
            fitting = [
                axis
                for axis in axes
                if axis not in found.values() and length - 1 < operand.size(axis) < length + max(1, kernel.sizes[axis])
            ]
            if fitting:
                found[index] = dim if dim in fitting else fitting[0]
            elif dim in axes and operand.ndim == len(self._shape) and operand.size(0) == self._shape[0]:
                found[index] = dim
        return found


def _kernel(name: str, operand: Tensor, argument: Callable[..., Any]) -> _Kernel | None:
    """None for a function that is not known to look at neighbours."""
    name = name.removesuffix("_with_indices")
    count = int(name[-2]) if name.endswith(("1d", "2d", "3d")) else max(0, operand.ndim - 2)
    ones = [1] * count
    if name in ("conv1d", "conv2d", "conv3d"):
        sizes = _dilated(argument(1, "weight").shape[2:], argument(5, "dilation", 1))
        return _Kernel(sizes, _each(argument(3, "stride", 1), count))
    if name.startswith("conv_transpose"):
        sizes = _dilated(argument(1, "weight").shape[2:], argument(7, "dilation", 1))
        steps = [Fraction(1, stride) for stride in _each(argument(3, "stride", 1), count)]
        return _Kernel([max(step, step + size * step - 1) for size, step in zip(sizes, steps, strict=True)], steps)
    if name.startswith(("max_pool", "avg_pool")):
        size = argument(1, "kernel_size")
        sizes = _dilated(_each(size, count), argument(4, "dilation", 1) if name.startswith("max") else 1)
        return _Kernel(sizes, _each(argument(2, "stride", size), count))
    if name in ("pixel_shuffle", "pixel_unshuffle"):
        step = (
            Fraction(1, argument(1, "upscale_factor")) if name == "pixel_shuffle" else argument(1, "downscale_factor")
        )
        return _Kernel([step] * 2, [step] * 2)
    if name == "interpolate":
        return _resampling(operand, argument)
    if name == "__getitem__" and isinstance(index := argument(1, "index"), tuple):
        last = index[1:] if index and index[0] is Ellipsis else index if len(index) == operand.ndim else ()
        if last and all(isinstance(each, slice) for each in last) and any(each.step is not None for each in last):
            strides = [int(each.step or 1) for each in last]
            return _Kernel(strides, strides)
    if name == "pad" and argument(2, "mode") == "circular":
        return _Kernel(ones, ones, [-1 - index // 2 for index, width in enumerate(argument(1, "pad")) if width])
    measures = name == "group_norm" or (name == "instance_norm" and argument(5, "use_input_stats", True))
    return _Kernel(ones, ones, range(-count, 0)) if measures or name.startswith("adaptive_") else None


def _shifts(name: str, argument: Callable[..., Any]) -> list[int]:
    if name in ("pad", "roll"):
        return [abs(int(each)) for each in _each(argument(1, "pad" if name == "pad" else "shifts"), 1)]
    slices = [each for each in _each(argument(1, "index"), 1) if isinstance(each, slice)] if "item" in name else []
    return [max(abs(int(each.start or 0)), -int(each.stop or 0)) for each in slices]


def _resampling(operand: Tensor, argument: Callable[..., Any]) -> _Kernel:
    lengths = operand.shape[2:]
    if (size := argument(1, "size")) is None:
        steps = [1 / Fraction(float(f)).limit_denominator(64) for f in _each(argument(2, "scale_factor"), len(lengths))]
    else:
        # The size is often a skip connection's, which misses a whole multiple by an element.
        pairs = zip(lengths, map(int, _each(size, len(lengths))), strict=False)
        steps = [Fraction(round(old / new)) if old > new else Fraction(1, round(new / old)) for old, new in pairs]
    blends = argument(3, "mode", "nearest").endswith(("linear", "cubic"))
    sizes = [step + int(blends and step < 1) for step in steps]
    stretched = [axis for axis in range(-len(steps), 0) if steps[axis] != 1 and argument(4, "align_corners")]
    return _Kernel(sizes, steps, stretched)


def _each(value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def _dilated(sizes: Sequence[int], dilation: Any) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(sizes, _each(dilation, len(sizes)), strict=False)]


def _merged(spreads: list[Spread]) -> Spread:
    if all(spread is spreads[0] for spread in spreads):
        return spreads[0]
    return Spread(
        tuple(map(min, zip(*(spread.step for spread in spreads), strict=True))),
        tuple(map(max, zip(*(spread.reach for spread in spreads), strict=True))),
        next((spread.spanned_by for spread in spreads if spread.spanned_by), None),
    )
