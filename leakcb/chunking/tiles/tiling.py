"""The loop over tiles."""

from __future__ import annotations

import functools
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks import aliasing
from leakcb.chunking.checks.verify import DependsOnSplitError, Verifier
from leakcb.chunking.checks.warn import warn
from leakcb.chunking.checks.watching import Watcher
from leakcb.chunking.loop import add_note, devices_of, free_leftovers, progress_bar
from leakcb.chunking.measuring import record_allocations
from leakcb.chunking.modules import bypassing, without_autocast_cache
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Buffer, Layout
from leakcb.chunking.sizing import Sizer, log, peak_bytes
from leakcb.chunking.tiles.grid import Box, Grid, crop, describe, elements, round_down, sides_of
from leakcb.chunking.tiles.probing import Geometry, Prober, copies
from leakcb.chunking.tiles.sides import Peaks, choose_sides
from leakcb.chunking.trimming import Trimmer
from leakcb.support.oom_errors import is_out_of_memory


class Tiling:
    """Computes each tile with its overlap, and copies the result without it into one buffer."""

    _geometry: Geometry
    _layout: Layout
    _grid: Grid

    def __init__(self, fn: Callable[..., Any], batch: Batch, sizer: Sizer, watcher: Watcher, out: Any) -> None:
        self._fn, self._batch, self._sizer, self._watcher = fn, batch, sizer, watcher
        self._buffer = Buffer(out)
        self._devices = devices_of(batch, watcher)
        self._trimmer = Trimmer(self._devices)
        self._done = 0
        self._in_place = False
        self._check_arguments()

    def run(self, sides: Sequence[int] | None, progress: bool, verify: bool) -> Any:
        # Each rank has its own number of tiles, so DDP must not wait for the others.
        with without_autocast_cache(), self._watcher.hooked(), bypassing(self._watcher.wrappers):
            self._plan(sides)
            grid, whole, checked = self._grid, math.prod(self._batch.lengths), False
            with progress_bar(whole, progress, "element") as advance:
                while grid:
                    tile = grid.next_tile()
                    # One tile is the unsplit call. It may still have to be split, if it does not fit.
                    if not checked and elements(tile) < whole:
                        checked = self._attempt(tile, functools.partial(self._check_split, verify))
                    elif self._attempt(tile, functools.partial(self._fill, tile)):
                        grid.finish()
                        self._done += elements(tile)
                        advance(elements(tile))
                        self._trimmer.between_chunks()
        return self._buffer.value

    def _check_arguments(self) -> None:
        batch, targets = self._batch, self._buffer.tensors
        if any(len({dim % tensor.ndim for dim in batch.dims}) < len(batch.dims) for tensor in batch.tensors):
            raise ValueError(f"dim is {tuple(batch.dims)}, which names a dimension twice; name each once")
        aliasing.check_out(targets, batch.shared)
        self._watcher.guard(list(targets.values()))
        for path, target in targets.items():
            for name, tensor in zip(batch.names, batch.tensors, strict=True):
                if not aliasing.overlap(target, tensor):
                    continue
                if any(batch.overlaps or ()) or not aliasing.same_elements(target, tensor):
                    raise ValueError(f"out{path} overlaps {name}, which later tiles still read; pass another tensor")
                self._in_place = True

    def _plan(self, sides: Sequence[int] | None) -> None:
        batch = self._batch
        self._geometry = geometry = Prober(self._fn, batch, self._watcher).geometry(sides)
        self._layout = Layout(geometry.sample, batch.dims)
        lengths = {path: [scale.length for scale in scales] for path, scales in geometry.scales.items()}
        shapes = {path: self._layout.shape(path, each) for path, each in lengths.items()}
        self._sizer.reserve(self._buffer.prepare(geometry.sample, shapes, batch.home))
        sides = sides or batch.lengths
        if self._sizer.is_automatic and all(batch.lengths):
            sides = choose_sides(geometry.axes, sides, geometry.sides, self._sizer, self._measure)
        self._grid = Grid(geometry.axes, sides)

    def _measure(self, sides: list[int]) -> Peaks:
        try:
            with record_allocations(self._devices) as changes:
                self._batch.call(self._fn, copies(self._batch, tuple((0, side) for side in sides)))
            return peak_bytes(changes, keeps_all=False)
        except Exception as error:
            if not is_out_of_memory(error):
                add_note(error, f"leakcb: raised on a trial tile of {describe(sides)}; nothing was written")
                raise
        free_leftovers(self._devices)
        return {device: self._sizer.budget_bytes(device) for device in self._devices}

    def _attempt(self, tile: Box, work: Callable[[], None]) -> bool:
        """False means that memory ran out, and that the tiles are now smaller."""
        writes, window = self._batch.write_counts(), describe(sides_of(self._grid.window(tile)))
        try:
            work()
            return True
        except BaseException as error:
            done = f"{self._done / max(1, math.prod(self._batch.lengths)):.0%} of the output was written"
            if not is_out_of_memory(error):
                add_note(error, f"leakcb: raised at the tile {[list(span) for span in tile]}; {done}")
                raise
            traceback.clear_frames(error.__traceback__)
            if writes != self._batch.write_counts():
                problem = "after an argument was changed in place, so the tile cannot be tried again"
                raise torch.cuda.OutOfMemoryError(f"out of memory {problem} ({done})") from error
            if not self._grid.shrink(tile):
                problem = f"even on the smallest tile, {window} with its overlap; free other memory, or lower overlap"
                raise torch.cuda.OutOfMemoryError(f"out of memory {problem} ({done})") from error
        free_leftovers(self._devices)
        log.warning("leakcb: out of memory on a tile of %s; going on with chunk_size=%s", window, (*self._grid.sides,))
        return False

    def _fill(self, tile: Box) -> None:
        batch, window = self._batch, self._grid.window(tile)
        result = Nest(batch.call(self._fn, copies(batch, window)))
        for path, value in self._parts(result, window, tile).items():
            crop(self._buffer.tensors[path], batch.dims, self._in_output(path, tile)).copy_(value)
            self._trimmer.output_bytes += 0 if self._in_place else value.nbytes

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
            parts[path] = crop(tensor, self._batch.dims, box)
        return parts

    def _in_output(self, path: str, box: Box) -> Box:
        spans = zip(self._geometry.scales[path], self._geometry.axes, box, strict=True)
        return tuple(scale.of(axis, *span) for scale, axis, span in spans)

    def _check_split(self, verify: bool) -> None:
        geometry, grid = self._geometry, self._grid
        if verify:
            self._verify()
        elif geometry.trace.met_operators or self._watcher.runs_script():
            # A trace does not see the layers in scripted or exported code, so only a sample can tell of them.
            try:
                self._verify()
            except DependsOnSplitError as error:
                warn(str(error))
        # Along a dimension with one tile, any context is there.
        overlaps = [
            axis.overlap if side < axis.length else math.inf for axis, side in zip(grid.axes, grid.sides, strict=True)
        ]
        self._batch.warn_of_unsplit_rows()
        self._watcher.warn_of_modules()
        self._watcher.warn_of(geometry.trace, geometry.spread, self._batch.dims, overlaps)

    def _verify(self) -> None:
        """Compare a tile in the middle with two that lie across it, so that the edges of each are inside another."""
        spans = []
        for axis, side in zip(self._grid.axes, self._grid.sides, strict=True):
            side = max(side, 2 * axis.stride)
            if axis.length < side + axis.stride:
                spans.append([(0, axis.length)] * 3)
                continue
            # Real windows start at multiples of this. An odd multiple shows a stride that they do not keep to.
            step = math.gcd(side, axis.overlap)
            step = step if step < side else round_down(side // 2, axis.stride)
            shift = step * ((side // 2 // step - 1) | 1)
            start = round_down((axis.length - side - axis.stride) // 2, side)
            end = start + side + shift
            across = (start + shift, end if end + axis.stride <= axis.length else axis.length)
            spans.append([(start, start + side), across, (start, start + shift)])
        verifier = Verifier(self._fn, self._batch, self._watcher, self._devices)

        def run(tile: Box, part: Box) -> dict[str, Tensor]:
            window = self._grid.window(tile)
            return self._parts(verifier.run(copies(self._batch, window), self._batch.dims), window, part)

        tile, *others = zip(*spans, strict=True)
        window = self._grid.window(tile)
        first = verifier.run(copies(self._batch, window), self._batch.dims)
        for other in others:
            common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(tile, other, strict=True))
            mine = self._parts(first, window, common)
            for path, theirs in run(other, common).items():
                verifier.compare(path, mine[path], theirs, "between two tiles that cover the same place")
        if self._geometry.spread.spanned_by == "circular padding":  # Only tiles at the border would show this.
            raise verifier.refusal("a tile at the border needs the opposite border")
