"""Measures how much context a function needs on each side of a tile, and where tiles may start."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.refusal import Refusal, depends_on_split
from leakcb.chunking.checks.trials import Trials
from leakcb.chunking.tiles.grid import Axis, round_down, round_up
from leakcb.chunking.tiles.probing import Geometry, no_room
from leakcb.chunking.tiles.strips import Strip, StripRun, Strips
from leakcb.support.oom_errors import is_out_of_memory
from leakcb.support.signals import pass_on_signals

T = TypeVar("T")

# A strip starts at least this long, and longer where the layers cannot be seen. It is doubled only so often.
_SHORTEST = 64
_SHORTEST_UNSEEN = 256
_DOUBLINGS = 4
# A stride that neither the layers nor the output show is looked for among these multiples of the known one.
_HIDDEN_STRIDES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14, 16, 32, 64)
# An influence below this share of the rounding tolerance is none.
_FADED = 1 / 16
# A fading influence is believed only if this share of the outputs responds to a change right beneath it.
_RESPONSIVE = 0.9
# Rounding flips at most this share of an argmax's or a threshold's results.
_FLIPS = 0.02
_NOISE_DRAWS = 4

#: The context that is needed before a place and after it.
_Reach = tuple[int, int]


class ReachMeter:
    """Changes each end of a strip, and looks how far into the output the change goes.

    NaN goes wherever there is a path, however small the weights. Where it cannot be followed, other values are used.
    """

    def __init__(self, trials: Trials, geometry: Geometry, index: int, given: int | None) -> None:
        self._trials = trials
        self._geometry = geometry
        self._index = index
        self._dim = trials.batch.dims[index]
        self._given = given
        self._strips = Strips(trials, geometry, index)
        self._trace = geometry.trace
        self._length = geometry.axes[index].length
        self._traced_reach = math.ceil(geometry.trace.spread.reach[index])
        #: The stride that is being tried.
        self._stride = self._known_stride = geometry.axes[index].stride

    def measure(self) -> Axis:
        try:
            outcome = self._trials.attempt(self._with_some_stride, keep_frames=True)
        except Refusal as refusal:
            overlap = round_up(self._traced_reach, self._known_stride)
            return Axis(self._length, self._known_stride, overlap, overlap, problem=refusal.with_traceback(None))
        if isinstance(outcome, Axis):
            return outcome
        if not is_out_of_memory(outcome):
            raise outcome
        sides = self._strips.sides
        axes = self._geometry.axes
        thinner = [round_up(max(1, side // 2), axis.stride) for side, axis in zip(sides, axes, strict=True)]
        thinner[self._index] = sides[self._index]
        self._strips.sides = list(map(min, sides, thinner))
        if self._strips.sides == sides:
            raise no_room(sides) from outcome
        return self.measure()

    def _with_some_stride(self) -> Axis:
        side = self._geometry.sides[self._index]
        strides = {self._known_stride * factor for factor in _HIDDEN_STRIDES} | {side, side // 2, side // 4}
        problems: list[str] = []
        for stride in sorted(each for each in strides if each and each % self._known_stride == 0):
            if problems and 3 * stride > self._length:
                break
            self._stride = stride
            outcome = _result_or_problem(self._with_this_stride)
            if isinstance(outcome, Axis):
                return outcome
            problems.append(outcome)
        reason = "an element depends on its place in the tile or on the tile's size"
        if names := self._trials.batch.unsplit_arguments():
            reason = f"{names[0]} is as large as the inputs but is not split, so it belongs among them"
        raise depends_on_split(f"{problems[0]}. Likely reason: {reason}", "Do that step outside the function")

    def _with_this_stride(self) -> Axis | str:
        """The axis, or what goes wrong at the seams."""
        base, reach = self._long_enough_strip()
        if problem := self._seam_problem(base, reach):
            return problem
        return Axis(self._length, self._stride, *reach, problem=self._remainder_problem(base, reach))

    def _remainder_problem(self, base: StripRun, reach: _Reach) -> Refusal | None:
        """Where the stride does not divide the input, resizing to a skip connection's size stretches all of it."""
        remainder = self._length % self._stride
        if not remainder or base.length == self._length:
            return None
        longer = self._strips.run(self._strips.make(base.length + remainder))
        problem = self._seam_problem(longer, reach)
        if problem is None:
            return None
        return depends_on_split(
            f"{problem}. Likely reason: the function resizes to a length, and its stride does not divide the input's",
            f"Pad dim {self._dim} from {self._length} to a multiple of {self._stride}",
        )

    def _long_enough_strip(self) -> tuple[StripRun, _Reach]:
        """The run of a strip that shows where the influence ends, and that reach."""
        trace = self._trace
        shortest = _SHORTEST if trace.saw_layers else _SHORTEST_UNSEEN
        shortest = max(shortest, 4 * (self._traced_reach + self._stride), 2 * trace.shift + 1, 2 * (self._given or 0))
        length = self._rounded(self._geometry.sides[self._index])
        while length < shortest:
            length *= 2
        for doubling in range(_DOUBLINGS + 1):
            base = self._strips.run(self._strips.make(min(length << doubling, self._length)))
            if reach := self._reach(base):
                return base, reach
            is_whole = base.length == self._length
            if trace.spread.spanned_by or (is_whole and doubling):
                break
            if is_whole:
                return base, self._reach_in_a_short_input(base)
        if self._trials.batch_norm() is not None and not trace.saw_layers:
            raise self._trials.batch_norm_refusal()
        cause = trace.spread.spanned_by or "something like a mean, a normalisation or attention"
        raise depends_on_split(
            f"{cause} makes each element depend on its whole tile along dim {self._dim}, which no overlap mends",
            "Apply that to the whole input outside the function",
        )

    def _rounded(self, elements: int | None) -> int:
        return round_up(elements or 0, self._stride)

    def _reach_in_a_short_input(self, base: StripRun) -> _Reach:
        """The input is hardly longer than the reach. A tile then needs all of it, unless less is shown to do."""
        overlap = self._rounded(self._given)
        if overlap < max(1, self._traced_reach) or self._seam_problem(base, (overlap, overlap)):
            overlap = self._rounded(self._length - self._stride)
        return overlap, overlap

    def _reach(self, base: StripRun) -> _Reach | None:
        """None if the influence goes too far for this strip to show its end."""
        strips = self._strips
        given = self._rounded(self._given)
        outcome = _result_or_problem(self._extent, base, [strips.make(base.length, math.nan)], 0)
        # The function may check its input for NaN.
        exact, shows_nan = (None, False) if isinstance(outcome, str) else outcome
        is_certain = shows_nan and all(map(rounding.is_continuous, base.strip))
        if exact and is_certain and (self._given is None or given >= max(exact)):
            return exact
        levels: list[float | None] = [None] * _NOISE_DRAWS
        # A value out of range could become an index, so it is tried only where nothing is rounded.
        levels += [0, 1] if base.trial.watcher.scores else [0, 1, 2]
        tolerance = self._trials.tolerance(*(each.rows for each in base.results.values() if each.is_output))
        others = [strips.make(base.length, level) for level in levels]
        faded, is_responsive = self._extent(base, others, tolerance * _FADED)
        if exact and is_certain:
            # The given overlap does not cover every path, but what lies beyond it may be lost in rounding.
            return faded if faded and is_responsive and max(faded) <= given else exact
        if faded is None:
            return None
        before, after = map(max, faded, exact or faded)
        if is_responsive or before + after >= 2 * self._traced_reach:
            return before, after
        # A threshold may hide the layers after it.
        traced = self._rounded(self._traced_reach)
        return max(before, traced), max(after, traced)

    def _extent(self, base: StripRun, others: list[Strip], share: float) -> tuple[_Reach | None, bool]:
        """How far it shows when `others` take the place of the strip's ends, and whether it shows plainly.

        Changes below `share` of the values do not count. If that is zero, `others` are NaN.
        """
        stride = self._stride
        first_stop = max(stride, round_down(base.length // 8, stride))
        last_start = max(stride, round_down(base.length - first_stop, stride))
        before = after = 0
        is_plain = True
        for other in others:
            head = self._strips.run_spliced(base.strip, other, 0, first_stop).results
            tail = self._strips.run_spliced(base.strip, other, last_start, base.length).results
            for name, values in base.results.items():
                by_head = values.changes(head.get(name), share)
                if places := by_head.any(1).nonzero().flatten().tolist():
                    before = max(before, math.ceil((places[-1] + 1) / values.ratio) - first_stop)
                if places := values.changes(tail.get(name), share).any(1).nonzero().flatten().tolist():
                    after = max(after, last_start - math.floor(places[0] / values.ratio))
                if values.is_output and not share:
                    is_plain &= bool(head[name].rows.isnan().any() or tail[name].rows.isnan().any())
                elif values.is_output and other is others[0]:
                    is_plain &= bool(by_head.float().mean(1).max() >= _RESPONSIVE)
        # Dilated kernels leave gaps, so an influence that ends late in the strip may go on beyond it.
        room = min(base.length - first_stop, last_start) - 1 if base.length == self._length else base.length // 2
        if max(before, after) > room:
            return None, is_plain
        return (self._rounded(before), self._rounded(after)), is_plain

    def _seam_problem(self, base: StripRun, reach: _Reach) -> str | None:
        """Cut the strip as tiles would, at odd multiples of the stride. Say how that changes the result, if it does."""
        stride = self._stride
        before, after = reach
        stop = stride * (max(base.length // 2, after + stride) // stride | 1)
        start = stride * (max(0, base.length // 2 - before) // 2 // stride | 1)
        trials = []
        problem = None
        if stop < base.length:
            head = self._strips.run(self._strips.cut(base.strip, 0, stop))
            trials.append(head.trial)
            problem = self._difference(base, head, offset=0, start=0, stop=stop - after)
        if start + before < base.length and not problem:
            tail = self._strips.run(self._strips.cut(base.strip, start, base.length))
            trials.append(tail.trial)
            problem = self._difference(base, tail, offset=start, start=start + before, stop=None)
        if len(trials) == 2 and not problem:
            self._trials.refuse_prefixes(*trials)
        return problem

    def _difference(self, base: StripRun, part: StripRun, *, offset: int, start: int, stop: int | None) -> str | None:
        """Compare the places from `start` to `stop` of a strip with those of a part that begins at `offset`."""
        has_scores = not all(each.is_output for each in base.results.values())
        for name, values in base.results.items():
            if name not in part.results or self._trials.is_random:
                continue
            mine = values.between(start, stop)
            theirs = part.results[name].between(start - offset, stop)
            if mine.shape != theirs.shape:
                return f"{name} has another size than its place in the input implies"
            found = rounding.difference(mine, theirs, self._trials.tolerance(mine))
            if found and not (has_scores and values.is_output and found.share <= _FLIPS):
                return f"{name} differs {found}, between two tiles that cover the same place"
        return None


def _result_or_problem(work: Callable[..., T], *args: Any) -> T | str:
    """The result of `work(*args)`, or a sentence on how the function has failed in it."""
    try:
        return work(*args)
    except Exception as error:
        pass_on_signals(error)
        if isinstance(error, Refusal) or is_out_of_memory(error):
            raise
        return f"the function fails on a part of a tile ({type(error).__name__}: {error})"
