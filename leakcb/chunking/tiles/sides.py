"""Chooses the tiles' sides from the memory that trial windows take."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence

import torch

from leakcb.chunking.measuring import Peaks
from leakcb.chunking.sizing import AMPLE_HOST_BYTES, MAX_GROWTH, SHARE, Sizer, log
from leakcb.chunking.tiles.grid import Axis, describe, round_down
from leakcb.model.sizes import format_bytes

# With sides of this many overlaps, about a third of an image's work is done twice. Larger tiles gain little.
_AMPLE_OVERLAPS = 8
# Where the usual share leaves tiles that are mostly overlap, they may take this much of the budget.
_TIGHT_SHARE = 2 / 3
# Sides are multiples of one of these where they can be, which suits kernels and strides that nothing has shown.
_ROUND_SIDES = (32, 8)


def choose_sides(
    axes: Sequence[Axis],
    limits: Sequence[int],
    first: Sequence[int],
    sizer: Sizer,
    measure: Callable[[list[int]], Peaks],
) -> list[int]:
    """The largest sides within `limits` whose windows fit the budget. `measure` runs a window of the given sides.

    Windows grow from `first`, until one is near enough to the size that it allows.
    """

    def sides(side: int) -> list[int]:
        """A tile that is as near to a square of this side as the limits and the strides allow."""
        return [axis.side(min(side, limit)) for axis, limit in zip(axes, limits, strict=True)]

    def window(side: int) -> list[int]:
        """That tile with its overlap."""
        return [min(axis.length, each + axis.before + axis.after) for axis, each in zip(axes, sides(side), strict=True)]

    def longest(elements: float, shape: Callable[[int], list[int]] = window) -> int:
        """The longest side whose shape has at most so many elements."""
        return max(1, bisect.bisect_right(options, elements, key=lambda side: math.prod(shape(side))))

    def trial_window(side: int) -> list[int]:
        """A trial window, which needs no overlap."""
        return [min(most, axis.side(side)) for axis, most in zip(axes, window(options[-1]), strict=True)]

    overlap = max(axis.overlap for axis in axes)
    trial = list(first)
    options = range(1, max(window(max(limits))) + 1)
    while True:
        # These are in bytes for an element, and `room` is in elements.
        costs = {device: peak / math.prod(trial) for device, peak in measure(trial).items() if peak}
        room = min((sizer.budget_bytes(device) / cost for device, cost in costs.items()), default=math.inf)
        side = max(longest(room * SHARE), min(2 * overlap, longest(room * _TIGHT_SHARE)))
        if not sizer.max_bytes and set(costs) == {torch.device("cpu")}:
            side = min(side, max(_AMPLE_OVERLAPS * overlap, longest(AMPLE_HOST_BYTES / max(costs.values()))))
        # A trial is wasted work, so it stays well below a real tile.
        goal = min(math.prod(window(side)) / 4, math.prod(trial) * MAX_GROWTH)
        larger = trial_window(longest(goal, trial_window))
        if math.prod(larger) < 2 * math.prod(trial):
            break
        trial = larger
    if sizer.max_bytes and math.prod(window(side)) > room:
        # What is set up once makes a small trial look costly, so only the smallest real tile can settle this.
        peak = max(measure(window(side)).values(), default=0)
        if peak > sizer.max_bytes:
            raise ValueError(
                f"the smallest tile, {describe(window(side))} with its overlap, takes {format_bytes(peak)}, and "
                f"max_memory is {format_bytes(sizer.max_bytes)}; raise max_memory, or lower overlap"
            )
    if side < max(limits):
        side = round_down(side, next((multiple for multiple in _ROUND_SIDES if side >= 4 * multiple), 1))
    log.info("leakcb: chose chunk_size=%s", tuple(sides(side)))
    return sides(side)
