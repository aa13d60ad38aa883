"""Measures how much context a function needs on each side of a tile, and where tiles may start."""

from __future__ import annotations

import dataclasses
import math
import traceback
from collections.abc import Sequence

import torch
from torch import Tensor

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.refusal import Refusal, depends_on_split
from leakcb.chunking.checks.trials import Trials
from leakcb.chunking.tiles.grid import round_down, round_up
from leakcb.chunking.tiles.probing import Geometry, no_room
from leakcb.chunking.tiles.strips import StripResponse, StripResult, Strips
from leakcb.support.oom_errors import is_out_of_memory
from leakcb.support.signals import pass_on_signals

# A strip starts at least this long, and longer where the layers cannot be seen. It is doubled only so often.
_SHORTEST, _SHORTEST_UNSEEN, _DOUBLINGS = 64, 256, 4
# A stride that neither the layers nor the output show is looked for among these multiples of the known one.
_HIDDEN_STRIDES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14, 16, 32, 64)
# An influence below this share of the rounding tolerance is none.
_FADED = 1 / 16
# A fading influence is believed only if this share of the outputs responds to a change right beneath it.
_RESPONSIVE = 0.9
# Rounding flips at most this share of an argmax's or a threshold's results.
_FLIPS = 0.02
_NOISE_DRAWS = 4

_Sides = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Reach:
    """Along one dimension. `before` and `after` are multiples of `stride`."""

    stride: int
    before: int = 0
    after: int = 0
    #: Why no overlap gives the unsplit result, if that is so.
    problem: Refusal | None = None


class ReachMeter:
    """Changes one end of a strip, and looks how far into the output the change goes.

    NaN goes wherever there is a path, however small the weights. Where it cannot be followed, other values are used.
    """

    def __init__(self, trials: Trials, geometry: Geometry, index: int, given: int | None) -> None:
        self._trials, self._geometry, self._index, self._given = trials, geometry, index, given
        self._strips = Strips(trials, geometry, index)
        self._length, self._dim = geometry.axes[index].length, trials.batch.dims[index]
        self._traced = math.ceil(geometry.spread.reach[index])

    def measure(self) -> Reach:
        known = self._geometry.axes[self._index].stride
        while True:
            try:
                return self._with_some_stride(known)
            except Refusal as refusal:
                side = round_up(self._traced, known)
                return Reach(known, side, side, refusal.with_traceback(None))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)
                if not self._make_thinner():
                    raise no_room(self._strips.sides) from error

    def _make_thinner(self) -> bool:
        before, axes = self._strips.sides, self._geometry.axes
        self._strips.sides = [
            side if index == self._index else min(side, round_up(max(1, side // 2), axes[index].stride))
            for index, side in enumerate(before)
        ]
        return self._strips.sides != before

    def _with_some_stride(self, known: int) -> Reach:
        side = self._geometry.sides[self._index]
        strides = {known * factor for factor in _HIDDEN_STRIDES} | {side // parts for parts in (1, 2, 4)}
        problem = None
        for stride in sorted(each for each in strides if each and each % known == 0):
            if problem and 3 * stride > self._length:
                break
            try:
                strip, base, sides = self._bounded(stride)
                found = self._seams(strip, base, stride, sides)
            except Refusal:
                raise
            except Exception as error:
                pass_on_signals(error)
                if is_out_of_memory(error):
                    raise
                found = f"the function fails on a part of a tile ({type(error).__name__}: {error})"
            if found is None:
                return Reach(stride, *sides)
            problem = problem or found
        reason = "an element depends on its place in the tile or on the tile's size"
        if names := self._trials.batch.unsplit_arguments():
            reason = f"{names[0]} is as large as the inputs but is not split, so it belongs among them"
        raise depends_on_split(f"{problem}. Likely reason: {reason}", "Do that step outside the function")

    def _bounded(self, stride: int) -> tuple[list[Tensor], StripResponse, _Sides]:
        """A strip that is long enough to show the reach, the function's response to it, and that reach."""
        geometry = self._geometry
        least = max(_SHORTEST if geometry.is_seen else _SHORTEST_UNSEEN, 4 * (self._traced + stride))
        least = max(least, 2 * geometry.trial.mode.shift + 1)
        length = round_up(geometry.sides[self._index], stride)
        while length < max(least, 2 * (self._given or 0)):
            length *= 2
        for doubling in range(_DOUBLINGS + 1):
            length = min(length, self._length)
            strip = self._strips.noise(length)
            base = self._strips.run(strip)
            if sides := self._sides(strip, base, stride):
                return strip, base, sides
            if geometry.spread.spanned_by:
                break
            if length == self._length:
                if doubling:
                    break
                return strip, base, self._in_a_short_input(strip, base, stride)
            length *= 2
        if self._trials.batch_norm() is not None and not geometry.is_seen:
            raise self._trials.batch_norm_refusal()
        cause = geometry.spread.spanned_by or "something like a mean, a normalisation or attention"
        raise depends_on_split(
            f"{cause} makes each element depend on its whole tile along dim {self._dim}, which no overlap mends",
            "Apply that to the whole input outside the function",
        )

    def _in_a_short_input(self, strip: list[Tensor], base: StripResponse, stride: int) -> _Sides:
        """The input is hardly longer than the reach. A tile then needs all of it, unless less is shown to do."""
        given = round_up(self._given or 0, stride)
        if given >= max(1, self._traced) and self._seams(strip, base, stride, (given, given)) is None:
            return given, given
        return (round_up(self._length - stride, stride),) * 2

    def _sides(self, strip: list[Tensor], base: StripResponse, stride: int) -> _Sides | None:
        """None if the influence goes too far for this strip to show its end."""
        strips = self._strips
        exact = None
        is_followed = False
        try:
            exact, is_followed = self._extent(strip, base, stride, [strips.filled(strip, math.nan)], 0)
        except Exception as error:  # The function may check its input.
            pass_on_signals(error)
            if is_out_of_memory(error):
                raise
        is_followed = is_followed and all(each.is_floating_point() or each.is_complex() for each in strip)
        if exact and is_followed and (self._given is None or round_up(self._given, stride) >= max(exact)):
            return exact
        others = [strips.noise(strip[0].size(self._dim)) for _ in range(_NOISE_DRAWS)]
        others += [strips.filled(strip, level) for level in (0, 1)]
        if not base.trial.mode.kept:  # A value out of range could become an index.
            others.append(strips.filled(strip, 2))
        margin = self._trials.tolerance(*(line.values for line in base.outputs.values())) * _FADED
        faded, is_responsive = self._extent(strip, base, stride, others, margin)
        if exact and is_followed:
            return faded if faded and is_responsive and max(faded) <= round_up(self._given or 0, stride) else exact
        if faded is None:
            return None
        sides = [max(pair) for pair in zip(faded, exact or faded, strict=True)]
        # A threshold may hide the layers after it.
        if not is_responsive and sum(sides) < 2 * self._traced:
            sides = [max(side, round_up(self._traced, stride)) for side in sides]
        return sides[0], sides[1]

    def _extent(
        self, strip: list[Tensor], base: StripResponse, stride: int, others: Sequence[list[Tensor]], margin: float
    ) -> tuple[_Sides | None, bool]:
        """How far it shows when `others` take the place of the strip's ends, and whether it shows plainly."""
        length = strip[0].size(self._dim)
        width = max(stride, round_down(length // 8, stride))
        edge = max(stride, round_down(length - width, stride))
        before = after = 0
        is_plain = True
        for number, other in enumerate(others):
            start = self._strips.run(self._strips.spliced(strip, other, 0, width)).lines
            end = self._strips.run(self._strips.spliced(strip, other, edge, length)).lines
            for name, line in base.lines.items():
                changes = [_changes(line, lines.get(name), margin) for lines in (start, end)]
                places = [each.any(1).nonzero() for each in changes]
                if len(places[0]):
                    before = max(before, math.ceil((int(places[0][-1]) + 1) / line.ratio) - width)
                if len(places[1]):
                    after = max(after, edge - math.floor(int(places[1][0]) / line.ratio))
                if name in base.outputs and margin and not number:
                    is_plain &= bool(changes[0].float().mean(1).max() >= _RESPONSIVE)
                elif name in base.outputs and not margin:
                    is_plain &= any(bool(lines[name].values.isnan().any()) for lines in (start, end))
        # Dilated kernels leave gaps, so an influence that ends late in the strip may go on beyond it.
        room = min(length - width, edge) - 1 if length == self._length else length // 2
        if max(before, after) > room:
            return None, is_plain
        return (round_up(before, stride), round_up(after, stride)), is_plain

    def _seams(self, strip: list[Tensor], base: StripResponse, stride: int, sides: _Sides) -> str | None:
        """Cut the strip as tiles would, at odd multiples of the stride. Say how that changes the result, if it does."""
        length, (before, after) = strip[0].size(self._dim), sides
        stop = stride * (max(length // 2, after + stride) // stride | 1)
        start = stride * (max(0, length // 2 - before) // 2 // stride | 1)
        windows: list[tuple[int, int, int, int | None]] = [(0, stop, 0, stop - after)] if stop < length else []
        windows += [(start, length, start + before, None)] if start + before < length else []
        trials = []
        for first, last, inner_start, inner_stop in windows:
            part = self._strips.run(self._strips.cut(strip, first, last))
            trials.append(part.trial)
            for name, line in base.lines.items():
                if name not in part.lines or self._trials.is_random:
                    continue
                mine, theirs = (
                    line.between(inner_start, inner_stop),
                    part.lines[name].between(inner_start - first, None),
                )
                theirs = theirs if inner_stop is None else theirs[: len(mine)]
                if mine.shape != theirs.shape:
                    return f"{name} has another size than its place in the input implies"
                found = rounding.difference(mine, theirs, self._trials.tolerance(mine))
                if found and not (base.scores and name in base.outputs and found.share <= _FLIPS):
                    return f"{name} differs {found}, between two tiles that cover the same place"
        if len(trials) == 2:
            self._trials.refuse_prefixes(*trials)
        return None


def _changes(base: StripResult, other: StripResult | None, margin: float) -> Tensor:
    """Which elements differ by more than `margin` times the values' usual size."""
    a = base.values
    if other is None or other.values.shape != a.shape:
        return torch.zeros_like(a, dtype=torch.bool)
    b = other.values
    differs = (a != b) & ~(a.isnan() & b.isnan())
    if margin and (a.is_floating_point() or a.is_complex()):
        sizes = a.abs().nan_to_num(0, 0).float()
        differs &= ~((a - b).abs() <= margin * sizes.clamp(min=2 * float(sizes.median())))
    return differs
