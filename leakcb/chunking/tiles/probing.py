"""Learns a function's strides and its outputs' sizes from small windows, whose results are not kept."""

from __future__ import annotations

import dataclasses
import math
import traceback
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.refusal import Refusal
from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.loop import add_note
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout
from leakcb.chunking.tiles.grid import Axis, Box, Scale, crop, describe, round_down, round_up, sides_of
from leakcb.chunking.tiles.tracing import Spread, Trace
from leakcb.support.oom_errors import is_out_of_memory

# The first window's side for one, two and more dimensions. These are small, and multiples of the usual strides.
_FIRST_SIDES = (1024, 32, 16)
# A window is grown this often for a function that fails on it, and tried this often in all.
_MAX_FAILURES, _MAX_PROBES = 4, 10
# A shorter window says too little of the output's scale.
_TELLING_SIDE = 8
# A ratio such as 3/2 is a scale, whereas 30/32 is a convolution without padding.
_MAX_DENOMINATOR = 4

#: For each output, its elements for one of the input's, along each tiled dimension.
Ratios = dict[str, list[Fraction]]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How tiles must lie for a function, and where their outputs go."""

    axes: list[Axis]
    scales: dict[str, list[Scale]]
    #: The last window that was tried, and its result.
    sides: list[int]
    sample: Nest
    trial: Trial
    spread: Spread
    #: Whether the trace has seen the layers.
    is_seen: bool


def copies(batch: Batch, window: Box) -> list[Tensor]:
    """A window of each input. A function that works in place must not change its neighbours' context."""
    return [crop(tensor, batch.dims, window).to(batch.device or tensor.device, copy=True) for tensor in batch.tensors]


class Prober:
    """Tries windows until one is a multiple of every stride that the function shows."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._batch = trials, trials.batch
        self._strides = [1] * len(trials.batch.dims)

    def geometry(self, wanted: Sequence[int] | None, overlaps: Sequence[int]) -> Geometry:
        batch = self._batch
        first = _FIRST_SIDES[min(len(batch.dims), len(_FIRST_SIDES)) - 1]
        limits = [side + overlap for side, overlap in zip(wanted, overlaps, strict=True)] if wanted else batch.lengths
        sides = [
            min(length, 1 << max(1, min(first, limit, length - 1)).bit_length() - 1)
            for limit, length in zip(limits, batch.lengths, strict=True)
        ]
        earlier = None
        failures = 0
        for _ in range(_MAX_PROBES):
            try:
                sample, trial, spread = self._run(tuple((0, side) for side in sides))
            except Exception as error:
                failures += 1
                sides = self._after_failure(error, sides, wanted, failures)
                continue
            ratios = self._ratios(sample, sides, spread)
            if (rounded := self._rounded(sides)) != sides:
                sides = rounded
            elif (earlier and self._agree(ratios, earlier, sides)) or self._is_explained(ratios, sides, spread):
                return self._geometry(ratios, sides, sample, trial, spread)
            elif earlier is None:
                # An output of fixed size would pass for a fraction of the input, until a second window is tried.
                earlier, sides = ratios, self._another(sides)
            else:
                break
        raise ValueError(
            f"the output's size along dim {tuple(batch.dims)} does not follow the tile's; it must be a whole multiple "
            "or fraction of it. Do global pooling and resizing to a fixed size outside the function"
        )

    def _run(self, window: Box) -> tuple[Nest, Trial, Spread]:
        traces: list[Trace] = []

        def watch(chunk: list[Tensor], run: Any) -> Trace:
            traces.append(Trace(self._batch.dims, chunk, run))
            return traces[-1]

        try:
            with self._trials.series():
                trial = self._trials.call(lambda: copies(self._batch, window), watch)
        finally:
            for trace in traces:
                self._strides = list(map(math.lcm, self._strides, trace.strides))
        return Nest(trial.result), trial, trial.mode.spread_of(trial.result)

    def _after_failure(
        self, error: Exception, sides: list[int], wanted: Sequence[int] | None, failures: int
    ) -> list[int]:
        lengths = self._batch.lengths
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)
            if (smaller := self._rounded([max(1, side // 2) for side in sides])) == sides:
                raise no_room(sides) from error
            return smaller
        if isinstance(error, Refusal):
            raise error
        if failures > _MAX_FAILURES or sides == lengths:
            self._trials.refuse_unsplit_argument(error)
            add_note(error, f"leakcb: raised on each trial tile, the last of {describe(sides)}; nothing was written")
            raise error
        if (rounded := self._rounded(sides)) != sides:
            return rounded
        # The function may need some size of its own, which the caller's tiles would then have.
        whole = [min(length, side) for length, side in zip(lengths, wanted or sides, strict=True)]
        if math.prod(whole) > math.prod(sides) and failures == _MAX_FAILURES // 2:
            return whole
        return self._rounded([2 * side for side in sides])

    def _rounded(self, sides: Sequence[int]) -> list[int]:
        spans = zip(sides, self._strides, self._batch.lengths, strict=True)
        return [min(length, round_up(side, stride)) for side, stride, length in spans]

    def _another(self, sides: list[int]) -> list[int]:
        """Other sides that keep to the strides: shorter ones where they can be, and not the whole length."""
        others = []
        for side, stride, length in zip(sides, self._strides, self._batch.lengths, strict=True):
            halves = side < length and side % (2 * stride) == 0 and (side >= _TELLING_SIDE or 2 * side >= length)
            others.append(side // 2 if halves else 2 * side)
        return self._rounded(others)

    def _ratios(self, sample: Nest, sides: list[int], spread: Spread) -> Ratios:
        """The ratios that a window shows. Their denominators join the strides."""
        dims = self._batch.dims
        Layout(sample, dims)
        ratios: Ratios = {path: [] for path in sample.tensors}
        for path, tensor in sample.tensors.items():
            if not all(-tensor.ndim <= dim < tensor.ndim for dim in dims):
                raise ValueError(
                    f"output{path} has shape {tuple(tensor.shape)} for a tile of {describe(sides)}, so it lacks dim "
                    f"{tuple(dims)}; if it only has fewer leading dimensions, count from the end, as in dim=(-2, -1)"
                )
            for index, (dim, side) in enumerate(zip(dims, sides, strict=True)):
                ratio = Fraction(tensor.size(dim), side or 1)
                if side == self._batch.lengths[index] or side % self._strides[index]:
                    ratio = Fraction(1)  # This window is either all there is, or about to be replaced.
                elif 1 not in (ratio.numerator, ratio.denominator, ratio * spread.step[index]) and (
                    ratio.denominator > _MAX_DENOMINATOR or side <= _TELLING_SIDE or not ratio
                ):
                    if not 0 < ratio <= Fraction(1, 2) or side % round(1 / ratio) == 0:
                        raise ValueError(
                            f"output{path} has {tensor.size(dim)} elements along dim {dim} for a tile of {side}, which "
                            "is no whole multiple or fraction; give the convolutions padding that keeps the size"
                        )
                    ratio = Fraction(1, round(1 / ratio))
                ratios[path].append(ratio)
        for each in ratios.values():
            self._strides = [
                math.lcm(stride, ratio.denominator) for stride, ratio in zip(self._strides, each, strict=True)
            ]
        return ratios

    def _agree(self, ratios: Ratios, earlier: Ratios, sides: list[int]) -> bool:
        return ratios.keys() == earlier.keys() and all(
            now == before or side == length
            for path in ratios
            for now, before, side, length in zip(ratios[path], earlier[path], sides, self._batch.lengths, strict=True)
        )

    def _is_explained(self, ratios: Ratios, sides: list[int], spread: Spread) -> bool:
        return not spread.spanned_by and all(
            side == length or (side >= _TELLING_SIDE and ratio in (1, 1 / step))
            for each in ratios.values()
            for ratio, step, side, length in zip(each, spread.step, sides, self._batch.lengths, strict=True)
        )

    def _geometry(self, ratios: Ratios, sides: list[int], sample: Nest, trial: Trial, spread: Spread) -> Geometry:
        batch, axes = self._batch, []
        for length, side, stride in zip(batch.lengths, sides, self._strides, strict=True):
            # A dimension whose every window is all of it has one tile.
            axes.append(Axis(length, max(1, length) if side == length else stride))
        corner = tuple(
            (round_down(axis.length - side, axis.stride), axis.length) for axis, side in zip(axes, sides, strict=True)
        )
        # Only the function knows whether it rounds a length up or down, where the stride does not divide it.
        last = sample if sides_of(corner) == sides else self._corner(corner)
        scales = {
            path: [
                Scale(ratio, int(start * ratio) + last.tensors[path].size(dim))
                for ratio, (start, _), dim in zip(each, corner, batch.dims, strict=True)
            ]
            for path, each in ratios.items()
        }
        return Geometry(axes, scales, sides, sample, trial, spread, trial.mode.has_seen(trial.result))

    def _corner(self, corner: Box) -> Nest:
        try:
            return self._run(corner)[0]
        except Exception as error:
            if is_out_of_memory(error):
                raise no_room(sides_of(corner)) from error
            add_note(
                error,
                f"leakcb: raised on the last tile; the input's {describe(self._batch.lengths)} may have to be padded "
                f"to a multiple of the function's stride, {describe(self._strides)}",
            )
            raise


def no_room(sides: Sequence[int]) -> Exception:
    return torch.cuda.OutOfMemoryError(
        f"out of memory even on a tile of {describe(sides)}; free other memory, or tile more dimensions"
    )
