"""`chunked_apply` over tiles."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.callee import Callee
from leakcb.chunking.checks import aliasing
from leakcb.chunking.checks.refusal import Refusal, depends_on_split
from leakcb.chunking.checks.trials import Trials
from leakcb.chunking.loop import Job, add_note, free_leftovers, run
from leakcb.chunking.measuring import record_allocations
from leakcb.chunking.modules import bypassing, without_autocast_cache
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Buffer, Layout
from leakcb.chunking.sizing import Sizer, log, peak_bytes
from leakcb.chunking.tiles.grid import Axis, Box, Grid, crop, describe, elements, round_up, sides_of
from leakcb.chunking.tiles.probing import Geometry, Prober, copies
from leakcb.chunking.tiles.reach import Reach, ReachMeter
from leakcb.chunking.tiles.sides import Peaks, choose_sides
from leakcb.support.oom_errors import is_out_of_memory

# A network's layers have many more channels than its input.
_WORKING_COPIES = 64


class Tiling(Job[Box]):
    """Computes each tile with its overlap, and copies the result without it into one buffer."""

    _geometry: Geometry
    _layout: Layout
    _grid: Grid

    def __init__(self, callee: Callee, batch: Batch, sizer: Sizer, out: Any, verify: bool) -> None:
        super().__init__(callee, batch, sizer)
        self._buffer, self._verify = Buffer(out), verify
        self._trials = Trials(callee, batch, list(self._buffer.tensors.values()))
        self._overlaps: Sequence[int] | None = None
        self._reaches: list[Reach] | None = None
        #: The dimensions, by index, along which tiles are known to give the unsplit result.
        self._checked: set[int] = set()
        self._done = 0
        #: Which of `out` is which of the inputs, if any is.
        self._in_place: str | None = None
        self._check_arguments()

    def run(self, sides: Sequence[int] | None, overlaps: Sequence[int] | None, progress: bool) -> Any:
        self._overlaps = overlaps
        # Each rank has its own number of tiles, so DDP must not wait for the others.
        with without_autocast_cache(), bypassing(self.callee.wrappers):
            self._plan(sides)
            total = math.prod(self.batch.lengths)
            tile_bytes = self.batch.tensors[0].nbytes * math.prod(self._grid.sides) // max(1, total)
            with self.trimmer.keeping(_WORKING_COPIES * tile_bytes):
                run(self, total, progress, "element")
        return self._buffer.value

    def next_piece(self) -> Box | None:
        return self._grid.next_tile()

    def prepare(self, piece: Box) -> Box:
        # One tile is the unsplit call. It may still have to be split, if it does not fit.
        if not self._split_axes(piece) - self._checked:
            return piece
        if self._reaches is None:
            self._grid = Grid(self._measured_axes(), self._grid.sides)
            piece = self._grid.next_tile() or piece
        split = self._split_axes(piece)
        if self._in_place and any(self._grid.axes[index].overlap for index in split):
            raise Refusal(f"{self._in_place}, which later tiles still read; pass another tensor")
        if self._verify:
            self._refuse_seams(split)
        self._checked |= split
        return piece

    def work(self, piece: Box) -> int:
        batch, window = self.batch, self._grid.window(piece)
        result = Nest(batch.call(self.callee.fn, copies(batch, window)))
        parts = self._parts(result, window, piece)
        self._buffer.check_values(parts)
        for path, value in parts.items():
            crop(self._buffer.tensors[path], batch.dims, self._in_output(path, piece)).copy_(value)
            self.trimmer.output_bytes += 0 if self._in_place else value.nbytes
        self._grid.finish()
        self._done += elements(piece)
        return elements(piece)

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
        batch, targets = self.batch, self._buffer.tensors
        if any(len({dim % tensor.ndim for dim in batch.dims}) < len(batch.dims) for tensor in batch.tensors):
            raise ValueError(f"dim is {tuple(batch.dims)}, which names a dimension twice; name each once")
        aliasing.check_out(targets, batch.shared)
        for path, target in targets.items():
            for name, tensor in zip(batch.names, batch.tensors, strict=True):
                if aliasing.overlap(target, tensor):
                    self._in_place = f"out{path} overlaps {name}"
                    if not aliasing.same_elements(target, tensor):
                        raise ValueError(f"{self._in_place}, which later tiles still read; pass another tensor")

    def _plan(self, sides: Sequence[int] | None) -> None:
        batch = self.batch
        self._geometry = geometry = Prober(self._trials).geometry(sides, self._overlaps or [0] * len(batch.dims))
        self._layout = Layout(geometry.sample, batch.dims)
        lengths = {path: [scale.length for scale in scales] for path, scales in geometry.scales.items()}
        shapes = {path: self._layout.shape(path, each) for path, each in lengths.items()}
        self.sizer.reserve(self._buffer.prepare(geometry.sample, shapes, batch.home))
        axes, sides = geometry.axes, sides or batch.lengths
        if self.sizer.is_automatic and all(batch.lengths):
            axes = self._measured_axes()
            sides = choose_sides(axes, sides, geometry.sides, self.sizer, self._measure)
        self._grid = Grid(axes, sides)

    def _measured_axes(self) -> list[Axis]:
        """The axes, with the strides and overlaps that tiles must keep to."""
        axes, reaches = [], []
        for index, axis in enumerate(self._geometry.axes):
            given = None if self._overlaps is None else self._overlaps[index]
            reach = Reach(axis.stride)
            if axis.stride < axis.length and (self._verify or given is None):
                reach = ReachMeter(self._trials, self._geometry, index, given).measure()
            reaches.append(reach)
            before, after = (reach.before, reach.after) if given is None else [round_up(given, reach.stride)] * 2
            axes.append(dataclasses.replace(axis, stride=reach.stride, before=before, after=after))
        self._reaches = reaches
        if self._overlaps is None:
            log.info("leakcb: measured an overlap of %s", [(axis.before, axis.after) for axis in axes])
        return axes

    def _split_axes(self, tile: Box) -> set[int]:
        lengths = zip(sides_of(tile), self.batch.lengths, strict=True)
        return {index for index, (side, length) in enumerate(lengths) if side < length}

    def _refuse_seams(self, split: set[int]) -> None:
        self._trials.refuse_what_was_seen(self._geometry.trial)
        reaches = {index: (self._reaches or ())[index] for index in sorted(split)}
        for reach in reaches.values():
            if reach.problem:
                raise reach.problem
        needed = {index: max(reach.before, reach.after) for index, reach in reaches.items()}
        for index, size in needed.items():
            if size > self._grid.axes[index].overlap:
                raise depends_on_split(
                    f"the function reads {size} elements to one side along dim {self.batch.dims[index]}, so tiles "
                    f"with an overlap of {(self._overlaps or ())[index]} would differ at the seams",
                    f"Pass at least overlap={max(needed.values())}, leave overlap out to have it measured",
                )

    def _measure(self, sides: list[int]) -> Peaks:
        devices = self.callee.devices
        try:
            with self._trials.series(), record_allocations(devices) as changes:
                self.batch.call(self.callee.fn, copies(self.batch, tuple((0, side) for side in sides)))
            return peak_bytes(changes, keeps_all=False)
        except Exception as error:
            if not is_out_of_memory(error):
                add_note(error, f"leakcb: raised on a trial tile of {describe(sides)}; nothing was written")
                raise
        free_leftovers(devices)
        return {device: self.sizer.budget_bytes(device) for device in devices}

    def _parts(self, result: Nest, window: Box, part: Box) -> dict[str, Tensor]:
        """What a window's result has for `part` of that window."""
        self._layout.check_structure(result)
        parts = {}
        for path, tensor in result.tensors.items():
            outer, inner = self._in_output(path, window), self._in_output(path, part)
            if tensor.shape != (expected := self._layout.shape(path, sides_of(outer))):
                raise ValueError(
                    f"output{path} has shape {tuple(tensor.shape)} for a tile of {describe(sides_of(window))}, where "
                    f"the first tile implies {expected}; its size must be a whole multiple or fraction of the tile's"
                )
            box = tuple(
                (start - origin, stop - origin) for (start, stop), (origin, _) in zip(inner, outer, strict=True)
            )
            parts[path] = crop(tensor, self.batch.dims, box)
        return parts

    def _in_output(self, path: str, box: Box) -> Box:
        spans = zip(self._geometry.scales[path], self._geometry.axes, box, strict=True)
        return tuple(scale.of(axis, *span) for scale, axis, span in spans)
