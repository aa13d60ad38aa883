"""`chunked_apply` over tiles."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from leakcb.chunking.checks import aliasing
from leakcb.chunking.checks.refusal import Refusal, depends_on_split
from leakcb.chunking.checks.trials import Trials
from leakcb.chunking.loop import Job, add_note
from leakcb.chunking.measuring import Peaks, measuring_peaks
from leakcb.chunking.modules import bypassing, without_autocast_cache
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout
from leakcb.chunking.sizing import log
from leakcb.chunking.tiles.grid import Axis, Box, Grid, crop, describe, round_up, sides_of
from leakcb.chunking.tiles.probing import GeometryFinder, copies
from leakcb.chunking.tiles.reach import ReachMeter
from leakcb.chunking.tiles.sides import choose_sides
from leakcb.support.oom_errors import is_out_of_memory

# A network's layers have many more channels than its input.
_WORKING_COPIES = 64


@dataclasses.dataclass(eq=False, kw_only=True)
class Tiling(Job[Box]):
    """Computes each tile with its overlap, and copies the result without it into one buffer."""

    #: The caller's choices, with one number for each tiled dimension.
    sides: Sequence[int] | None
    overlaps: Sequence[int] | None
    unit = "element"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._trials = Trials(self)
        self._grid: Grid
        #: What each axis needs. It is empty until that has been measured.
        self._needed: list[Axis] = []
        #: The dimensions, by index, along which tiles are known to give the unsplit result.
        self._checked: set[int] = set()
        self._done = 0
        #: Which of `out` is which of the inputs, if any is.
        self._in_place: str | None = None
        self._check_arguments()

    def run(self, progress: bool) -> Any:
        # Each rank has its own number of tiles, so DDP must not wait for the others.
        with without_autocast_cache(), bypassing(self.callee.wrappers):
            self._plan()
            tile_share = math.prod(self._grid.sides) / max(1, math.prod(self.batch.lengths))
            with self.trimmer.keeping(int(_WORKING_COPIES * tile_share * self.batch.tensors[0].nbytes)):
                return super().run(progress)

    def next_piece(self) -> Box | None:
        return self._grid.next_tile()

    def prepare(self, piece: Box) -> Box:
        # One tile is the unsplit call. It may still have to be split, if it does not fit.
        if not self._split_axes(piece) - self._checked:
            return piece
        if not self._needed:
            self._grid = Grid(self._measured_axes(), self._grid.sides)
            piece = self._grid.next_tile() or piece
        split = self._split_axes(piece)
        if self._in_place and any(self._grid.axes[index].overlap for index in split):
            raise Refusal(f"{self._in_place}, which later tiles still read; pass another tensor")
        if self.verify:
            self._refuse_seams(split)
        self._checked |= split
        return piece

    def work(self, piece: Box) -> int:
        batch = self.batch
        window = self._grid.window(piece)
        result = Nest(batch.call(self.callee.fn, copies(batch, window)))
        parts = self._parts(result, window, piece)
        self.buffer.check_values(parts)
        for path, value in parts.items():
            crop(self.buffer.tensors[path], batch.dims, self._in_output(path, piece)).copy_(value)
            self.trimmer.output_bytes += 0 if self._in_place else value.nbytes
        self._grid.finish()
        elements = math.prod(sides_of(piece))
        self._done += elements
        return elements

    def shrink(self, piece: Box) -> str | None:
        window = describe(sides_of(self._grid.window(piece)))
        self.too_large = f"even on the smallest tile, {window} with its overlap; free other memory, or lower overlap"
        if not self._grid.shrink(piece):
            return None
        return f"a tile of {window}; going on with chunk_size={(*self._grid.sides,)}"

    def describe(self, piece: Box) -> tuple[str, str]:
        share = self._done / max(1, math.prod(self.batch.lengths))
        return f"the tile {[list(span) for span in piece]}", f"{share:.0%} of the output was written"

    def _check_arguments(self) -> None:
        batch = self.batch
        targets = self.buffer.tensors
        if any(len({dim % tensor.ndim for dim in batch.dims}) < len(batch.dims) for tensor in batch.tensors):
            raise ValueError(f"dim is {tuple(batch.dims)}, which names a dimension twice; name each once")
        aliasing.check_out(targets, batch.shared)
        for path, target in targets.items():
            for name, tensor in zip(batch.names, batch.tensors, strict=True):
                if aliasing.overlap(target, tensor):
                    self._in_place = f"out{path} overlaps {name}"
                    if not aliasing.same_elements(target, tensor):
                        raise ValueError(f"{self._in_place}, which later tiles still read; pass another tensor")

    def _plan(self) -> None:
        batch = self.batch
        self._geometry = geometry = GeometryFinder(self._trials, self.sides, self.overlaps).find()
        self._layout = Layout(geometry.sample, batch.dims)
        shapes = {
            path: self._layout.shape(path, [scale.length for scale in scales])
            for path, scales in geometry.scales.items()
        }
        self.sizer.reserve(self.buffer.prepare(geometry.sample, shapes, batch.home))
        axes = geometry.axes
        sides = self.sides or batch.lengths
        if self.sizer.is_automatic and all(batch.lengths):
            axes = self._measured_axes()
            sides = choose_sides(axes, sides, geometry.sides, self.sizer, self._peaks)
        self._grid = Grid(axes, sides)

    def _measured_axes(self) -> list[Axis]:
        """The axes, with the strides and overlaps that tiles must keep to."""
        needed = []
        chosen = []
        for index, axis in enumerate(self._geometry.axes):
            given = self.overlaps[index] if self.overlaps else None
            if axis.stride < axis.length and (self.verify or given is None):
                axis = ReachMeter(self._trials, self._geometry, index, given).measure()
            needed.append(axis)
            if given is not None:
                overlap = round_up(given, axis.stride)
                axis = Axis(axis.length, axis.stride, overlap, overlap)
            chosen.append(axis)
        self._needed = needed
        if self.overlaps is None:
            log.info("leakcb: measured an overlap of %s", [(axis.before, axis.after) for axis in chosen])
        return chosen

    def _split_axes(self, tile: Box) -> set[int]:
        lengths = zip(sides_of(tile), self.batch.lengths, strict=True)
        return {index for index, (side, length) in enumerate(lengths) if side < length}

    def _refuse_seams(self, split: set[int]) -> None:
        self._trials.refuse_what_was_seen()
        needed = {index: self._needed[index] for index in sorted(split)}
        for axis in needed.values():
            if axis.problem:
                raise axis.problem
        for index, axis in needed.items():
            if self.overlaps and axis.overlap > self._grid.axes[index].overlap:
                enough = max(each.overlap for each in needed.values())
                raise depends_on_split(
                    f"the function reads {axis.overlap} elements to one side along dim {self.batch.dims[index]}, so "
                    f"tiles with an overlap of {self.overlaps[index]} would differ at the seams",
                    f"Pass at least overlap={enough}, leave overlap out to have it measured",
                )

    def _peaks(self, sides: list[int]) -> Peaks:
        """What a trial window takes. One that does not fit counts as taking the whole budget."""
        devices = self.callee.devices

        def measure() -> Peaks:
            with self._trials.series(), measuring_peaks(devices) as peaks:
                self.batch.call(self.callee.fn, copies(self.batch, tuple((0, side) for side in sides)))
            return peaks

        outcome = self._trials.attempt(measure, keep_frames=True)
        if not isinstance(outcome, Exception):
            return outcome
        if is_out_of_memory(outcome):
            return {device: self.sizer.budget_bytes(device) for device in devices}
        add_note(outcome, f"leakcb: raised on a trial tile of {describe(sides)}; nothing was written")
        raise outcome

    def _parts(self, result: Nest, window: Box, part: Box) -> dict[str, Tensor]:
        """What a window's result has for `part` of that window."""
        self._layout.check_structure(result)
        parts = {}
        for path, tensor in result.tensors.items():
            outer = self._in_output(path, window)
            expected = self._layout.shape(path, sides_of(outer))
            if tensor.shape != expected:
                raise ValueError(
                    f"output{path} has shape {tuple(tensor.shape)} for a tile of {describe(sides_of(window))}, where "
                    f"the first tile implies {expected}; its size must be a whole multiple or fraction of the tile's"
                )
            spans = zip(self._in_output(path, part), outer, strict=True)
            box = tuple((start - origin, stop - origin) for (start, stop), (origin, _) in spans)
            parts[path] = crop(tensor, self.batch.dims, box)
        return parts

    def _in_output(self, path: str, box: Box) -> Box:
        spans = zip(self._geometry.scales[path], self._geometry.axes, box, strict=True)
        return tuple(scale.of(axis, *span) for scale, axis, span in spans)
