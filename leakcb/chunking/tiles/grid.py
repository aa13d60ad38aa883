"""Where the tiles are, in the input and in the output."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor

from leakcb.chunking.batch import checked_dim
from leakcb.chunking.checks.refusal import Refusal

#: A start and a stop along each tiled dimension.
Box = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Axis:
    """One tiled dimension. Tiles start at multiples of `stride`, and their context on each side is such a multiple."""

    length: int
    stride: int
    before: int = 0
    after: int = 0
    #: Why no overlap gives the unsplit result, if that is so.
    problem: Refusal | None = None

    @property
    def overlap(self) -> int:
        return max(self.before, self.after)

    def window(self, start: int, stop: int) -> tuple[int, int]:
        return max(0, start - self.before), min(self.length, stop + self.after)

    def side(self, wanted: int) -> int:
        """The longest side that keeps to the stride and, where that is possible, to `wanted`."""
        return self.length if wanted >= self.length else max(self.stride, round_down(wanted, self.stride))


@dataclasses.dataclass(frozen=True)
class Scale:
    """One output along one axis: its elements for each of the input's, and its length, which may be rounded."""

    ratio: Fraction
    length: int

    def of(self, axis: Axis, start: int, stop: int) -> tuple[int, int]:
        up, down = self.ratio.as_integer_ratio()  # Fractions are slow, and this runs for each tile.
        return start * up // down, self.length if stop == axis.length else stop * up // down


class Grid:
    """The tiles that are still to do. They are cut as they are needed, so `sides` may shrink on the way."""

    def __init__(self, axes: Sequence[Axis], sides: Sequence[int]) -> None:
        self.axes = axes
        self.sides = [axis.side(side) for axis, side in zip(axes, sides, strict=True)]
        self._pending: list[Box] = [tuple((0, axis.length) for axis in axes)]

    def next_tile(self) -> Box | None:
        """The next tile, without its overlap. It stays the next until `finish` or `shrink`."""
        if not self._pending:
            return None
        box = self._pending.pop()
        for index, (axis, side) in enumerate(zip(self.axes, self.sides, strict=True)):
            start, stop = box[index]
            # A rest shorter than the stride joins its neighbour, since it may have no output of its own.
            if stop - start >= side + axis.stride:
                self._pending.append((*box[:index], (start + side, stop), *box[index + 1 :]))
                box = (*box[:index], (start, start + side), *box[index + 1 :])
        self._pending.append(box)
        return box

    def finish(self) -> None:
        self._pending.pop()

    def shrink(self, failed: Box) -> bool:
        """Halve the longest side of a tile that did not fit. False if none can be shorter."""
        lengths = sides_of(failed)
        divisible = [index for index, axis in enumerate(self.axes) if lengths[index] >= 2 * axis.stride]
        if not divisible:
            return False
        index = max(divisible, key=lengths.__getitem__)
        self.sides[index] = self.axes[index].side((lengths[index] + 1) // 2)
        return True

    def window(self, tile: Box) -> Box:
        return tuple(axis.window(*span) for axis, span in zip(self.axes, tile, strict=True))


def crop(tensor: Tensor, dims: Sequence[int], box: Box) -> Tensor:
    index = [slice(None)] * tensor.ndim
    for dim, span in zip(dims, box, strict=True):
        index[dim] = slice(*span)
    return tensor[tuple(index)]


def sides_of(box: Box) -> list[int]:
    return [stop - start for start, stop in box]


def describe(sides: Sequence[int]) -> str:
    return " x ".join(map(str, sides))


def round_down(number: int, multiple: int) -> int:
    return number // multiple * multiple


def round_up(number: int, multiple: int) -> int:
    return -round_down(-number, multiple)


def checked_tiling(dim: Any, overlap: Any, chunk_size: Any) -> tuple[list[int], list[int] | None, list[int] | None]:
    """The dimensions, perhaps with an overlap and a side for each."""
    dims = list(map(checked_dim, dim)) if isinstance(dim, tuple | list) else [checked_dim(dim)]
    if not dims:
        raise ValueError(f"dim is {dim!r}; pass the dimensions to tile, such as (2, 3)")

    def one_for_each(name: str, value: Any, least: int) -> list[int]:
        values = list(value) if isinstance(value, tuple | list) else [value] * len(dims)
        if any(isinstance(each, bool) or not hasattr(each, "__index__") for each in values):
            raise TypeError(f"{name} is {value!r}; pass a whole number of elements, or one for each of dim")
        if len(values) != len(dims) or min(values) < least:
            raise ValueError(f"{name} is {value!r}; pass {least} or more elements, or such a number for each of dim")
        return list(map(operator.index, values))

    sides = None if chunk_size is None else one_for_each("chunk_size", chunk_size, 1)
    overlaps = None if overlap is None else one_for_each("overlap", overlap, 0)
    return dims, overlaps, sides
