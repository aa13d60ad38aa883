"""Learns a function's strides and its outputs' sizes from small windows, whose results are not kept."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.trials import Trials
from leakcb.chunking.loop import add_note
from leakcb.chunking.nesting import Nest, has_dim
from leakcb.chunking.outputs import Layout
from leakcb.chunking.tiles.grid import Axis, Box, Scale, crop, describe, round_down, round_up, sides_of
from leakcb.chunking.tiles.tracing import TileTrace
from leakcb.support.oom_errors import is_out_of_memory

# The first window's side for one, two and more dimensions. These are small, and multiples of the usual strides.
_FIRST_SIDES = (1024, 32, 16)
# A window is grown this often for a function that fails on it, and tried this often in all.
_MAX_FAILURES = 4
_MAX_WINDOWS = 10
# A shorter window says too little of the output's scale.
_TELLING_SIDE = 8
# A ratio such as 3/2 is a scale, whereas 30/32 is a convolution without padding.
_MAX_DENOMINATOR = 4

#: By an output's path and the index of a tiled dimension, its elements for one of the input's.
_Ratios = dict[tuple[str, int], Fraction]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How tiles must lie for a function, and where their outputs go."""

    axes: list[Axis]
    scales: dict[str, list[Scale]]
    #: The last window that was tried, its result and its trace.
    sides: list[int]
    sample: Nest
    trace: TileTrace


def copies(batch: Batch, window: Box) -> list[Tensor]:
    """A window of each input. A function that works in place must not change its neighbours' context."""
    return [crop(tensor, batch.dims, window).to(batch.device or tensor.device, copy=True) for tensor in batch.tensors]


class GeometryFinder:
    """Tries windows until one is a multiple of every stride that the function shows."""

    def __init__(self, trials: Trials, wanted: Sequence[int] | None, overlaps: Sequence[int] | None) -> None:
        self._trials = trials
        self._dims = trials.batch.dims
        self._lengths = trials.batch.lengths
        self._wanted = wanted
        self._strides = [1] * len(self._dims)
        self._failures = 0
        #: The sides of the window to try next. The first has powers of two, and is no larger than a tile.
        self._sides = []
        for index, length in enumerate(self._lengths):
            most = min(_FIRST_SIDES[: len(self._dims)][-1], length - 1)
            if wanted:
                most = min(most, wanted[index] + (overlaps[index] if overlaps else 0))
            self._sides.append(min(length, 2 ** (max(1, most).bit_length() - 1)))

    def find(self) -> Geometry:
        earlier: _Ratios | None = None
        for _ in range(_MAX_WINDOWS):
            outcome = self._trials.attempt(self._run, tuple((0, side) for side in self._sides), keep_frames=True)
            if isinstance(outcome, Exception):
                self._sides = self._sides_after(outcome)
                continue
            sample, trace = outcome
            ratios = self._ratios(sample, trace)
            rounded = self._rounded(self._sides)
            if rounded != self._sides:
                self._sides = rounded
            elif self._is_explained(ratios, trace) or (earlier and self._agree(ratios, earlier)):
                return self._geometry(ratios, sample, trace)
            elif earlier is None:
                # An output of fixed size would pass for a fraction of the input, until a second window is tried.
                earlier = ratios
                self._sides = self._other_sides()
            else:
                break
        raise ValueError(
            f"the output's size along dim {tuple(self._dims)} does not follow the tile's; it must be a whole multiple "
            "or fraction of it. Do global pooling and resizing to a fixed size outside the function"
        )

    def _run(self, window: Box) -> tuple[Nest, TileTrace]:
        trials = self._trials
        with trials.series():
            watch = functools.partial(TileTrace, self._dims, self._strides)
            trial = trials.call(functools.partial(copies, trials.batch, window), watch)
        result = Nest(trial.result)
        trial.watcher.finish(result)
        return result, trial.watcher

    def _sides_after(self, error: Exception) -> list[int]:
        """The window to try after one on which the function has failed."""
        sides = self._sides
        self._failures += 1
        if is_out_of_memory(error):
            smaller = self._rounded([max(1, side // 2) for side in sides])
            if smaller == sides:
                raise no_room(sides) from error
            return smaller
        if self._failures > _MAX_FAILURES or sides == self._lengths:
            self._trials.refuse_unsplit_argument(error)
            add_note(error, f"leakcb: raised on each trial tile, the last of {describe(sides)}; nothing was written")
            raise error
        if self._rounded(sides) != sides:
            return self._rounded(sides)
        # The function may need some size of its own, which the caller's tiles would then have.
        tile = list(map(min, self._lengths, self._wanted or sides))
        if math.prod(tile) > math.prod(sides) and self._failures == _MAX_FAILURES // 2:
            return tile
        return self._rounded([2 * side for side in sides])

    def _rounded(self, sides: Sequence[int]) -> list[int]:
        return list(map(min, self._lengths, map(round_up, sides, self._strides)))

    def _other_sides(self) -> list[int]:
        """Other sides that keep to the strides: shorter ones where they can be, and not the whole length."""
        others = []
        for side, stride, length in zip(self._sides, self._strides, self._lengths, strict=True):
            halves = side < length and side % (2 * stride) == 0 and (side >= _TELLING_SIDE or 2 * side >= length)
            others.append(side // 2 if halves else 2 * side)
        return self._rounded(others)

    def _is_whole(self, index: int) -> bool:
        return self._sides[index] == self._lengths[index]

    def _ratios(self, sample: Nest, trace: TileTrace) -> _Ratios:
        """The ratios that a window shows. Their denominators join the strides."""
        Layout(sample, self._dims)  # This refuses an output that cannot be joined.
        ratios = {}
        for path, tensor in sample.tensors.items():
            for index, dim in enumerate(self._dims):
                if not has_dim(tensor, dim):
                    raise ValueError(
                        f"output{path} has shape {tuple(tensor.shape)} for a tile of {describe(self._sides)}, so it "
                        f"lacks dim {tuple(self._dims)}; if it only has fewer leading dimensions, count from the end, "
                        "as in dim=(-2, -1)"
                    )
                ratios[path, index] = self._ratio(path, index, tensor.size(dim), trace.spread.step[index])
        for (_, index), ratio in ratios.items():
            self._strides[index] = math.lcm(self._strides[index], ratio.denominator)
        return ratios

    def _ratio(self, path: str, index: int, size: int, traced_step: Fraction) -> Fraction:
        side = self._sides[index]
        if self._is_whole(index) or side % self._strides[index]:
            return Fraction(1)  # This window is either all there is, or about to be replaced.
        ratio = Fraction(size, side)
        if 1 in (ratio.numerator, ratio.denominator, ratio * traced_step):
            return ratio
        if ratio.denominator <= _MAX_DENOMINATOR and side > _TELLING_SIDE:
            return ratio
        # A stride that does not divide the side leaves a rounded size.
        stride = round(1 / ratio)
        if ratio <= Fraction(1, 2) and side % stride:
            return Fraction(1, stride)
        raise ValueError(
            f"output{path} has {size} elements along dim {self._dims[index]} for a tile of {side}, which is no whole "
            "multiple or fraction; give the convolutions padding that keeps the size"
        )

    def _agree(self, ratios: _Ratios, earlier: _Ratios) -> bool:
        if ratios.keys() != earlier.keys():
            return False
        return all(ratio == earlier[path, index] or self._is_whole(index) for (path, index), ratio in ratios.items())

    def _is_explained(self, ratios: _Ratios, trace: TileTrace) -> bool:
        """Whether the traced layers account for each ratio, so that one window is enough."""
        for (_, index), ratio in ratios.items():
            is_traced = self._sides[index] >= _TELLING_SIDE and ratio in (1, 1 / trace.spread.step[index])
            if not is_traced and not self._is_whole(index):
                return False
        return not trace.spread.spanned_by

    def _geometry(self, ratios: _Ratios, sample: Nest, trace: TileTrace) -> Geometry:
        axes = []
        corner: Box = ()
        for length, side, stride in zip(self._lengths, self._sides, self._strides, strict=True):
            # A dimension whose every window is all of it has one tile.
            axes.append(Axis(length, max(1, length) if side == length else stride))
            corner += ((round_down(length - side, stride), length),)
        # Only the function knows whether it rounds a length up or down, where the stride does not divide it.
        last = sample if sides_of(corner) == self._sides else self._run_corner(corner)
        scales: dict[str, list[Scale]] = {path: [] for path in sample.tensors}
        for (path, index), ratio in ratios.items():
            start, _ = corner[index]
            scales[path].append(Scale(ratio, int(start * ratio) + last.tensors[path].size(self._dims[index])))
        return Geometry(axes, scales, self._sides, sample, trace)

    def _run_corner(self, corner: Box) -> Nest:
        outcome = self._trials.attempt(self._run, corner, keep_frames=True)
        if not isinstance(outcome, Exception):
            return outcome[0]
        if is_out_of_memory(outcome):
            raise no_room(sides_of(corner)) from outcome
        add_note(
            outcome,
            f"leakcb: raised on the last tile; the input's {describe(self._lengths)} may have to be padded to a "
            f"multiple of the function's stride, {describe(self._strides)}",
        )
        raise outcome


def no_room(sides: Sequence[int]) -> Exception:
    return torch.cuda.OutOfMemoryError(
        f"out of memory even on a tile of {describe(sides)}; free other memory, or tile more dimensions"
    )
