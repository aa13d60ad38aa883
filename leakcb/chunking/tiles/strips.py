"""Runs the function on thin strips of made-up values, to see which outputs a part of the input affects."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.rounding import is_continuous
from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.checks.watcher import TorchCall, Watcher, copies_only_shape
from leakcb.chunking.nesting import Nest, has_dim
from leakcb.chunking.tiles.probing import Geometry

# An input's range is taken from about this many places along each tiled dimension.
_SAMPLED_PLACES = 24
_MAX_SCORES = 4

#: A tensor for each of the inputs.
Strip = list[Tensor]


@dataclasses.dataclass
class StripValues:
    """An output or a score, with a row for each of its places along the strip."""

    rows: Tensor
    #: Its places for each of the input's.
    ratio: Fraction
    is_output: bool

    def between(self, start: int, stop: int | None) -> Tensor:
        return self.rows[int(start * self.ratio) : None if stop is None else int(stop * self.ratio)]

    def changes(self, other: StripValues | None, share: float) -> Tensor:
        """Which elements differ in `other` by more than this share of the values' usual size."""
        if other is None or other.rows.shape != self.rows.shape:
            return torch.zeros_like(self.rows, dtype=torch.bool)
        margin = None
        if share and is_continuous(self.rows):
            sizes = rounding.magnitudes(self.rows).float()
            margin = share * sizes.clamp(min=2 * sizes.median())
        return rounding.differs(self.rows, other.rows, margin)


@dataclasses.dataclass
class StripRun:
    strip: Strip
    length: int
    trial: Trial
    #: By the name that a refusal gives them.
    results: dict[str, StripValues]


class _ScoreWatcher(Watcher):
    """Keeps the last few scores, which are what an argmax, a threshold or a rounding was given.

    They show an influence that is too weak to change the outcome.
    """

    def __init__(self, strip: Strip) -> None:
        super().__init__()
        self.scores: list[Tensor] = []

    def see(self, call: TorchCall) -> Any:
        result = self.run(call)
        made = result[-1] if isinstance(result, tuple) and result else result
        given = call.args[0] if call.args else None
        if not (isinstance(given, Tensor) and isinstance(made, Tensor)) or given.is_nested:
            return result
        is_discrete = not is_continuous(made) or call.name in ("round", "floor", "ceil", "sign", "trunc")
        if not is_discrete or not is_continuous(given) or copies_only_shape(call.name):
            return result
        self.scores = [given.clone(), *self.scores][:_MAX_SCORES]
        # NaN as an index would be out of range, which a GPU does not recover from.
        return result.masked_fill(given.isnan(), 0) if call.name in ("to", "long", "int", "type") else result


class Strips:
    """Strips along one tiled dimension. Real values would not do: a flat background hides how far a model reads."""

    def __init__(self, trials: Trials, geometry: Geometry, index: int) -> None:
        self._trials = trials
        self._batch = batch = trials.batch
        self._dim = batch.dims[index]
        self._ratios = {path: scales[index].ratio for path, scales in geometry.scales.items()}
        self._generator = torch.Generator().manual_seed(index)
        self._ranges = [_range_of(tensor, batch.dims) for tensor in batch.tensors]
        #: Only the sides along the other dimensions are used.
        self.sides = geometry.sides

    def make(self, length: int, level: float | None = None) -> Strip:
        """Noise in each input's range. With `level`, floats are constant: 0 is their least value, 1 their greatest."""
        strip = []
        for tensor, (low, high) in zip(self._batch.tensors, self._ranges, strict=True):
            shape = list(tensor.shape)
            for dim, side in zip(self._batch.dims, self.sides, strict=True):
                shape[dim] = length if dim == self._dim else side
            unit = torch.rand(shape, generator=self._generator, device="cpu")
            if not is_continuous(tensor):
                values = (low + unit * (high + 1 - low)).floor().clamp(low, high)
            else:
                values = low + (unit if level is None else unit.fill_(level)) * (high - low)
            strip.append(values.to(self._batch.device or tensor.device, tensor.dtype))
        return strip

    def cut(self, strip: Strip, start: int, stop: int) -> Strip:
        return [tensor.narrow(self._dim, start, stop - start) for tensor in strip]

    def run_spliced(self, strip: Strip, other: Strip, start: int, stop: int) -> StripRun:
        """Run `strip`, with the values of `other` from `start` to `stop`."""
        spliced = list(map(Tensor.clone, strip))
        for target, source in zip(self.cut(spliced, start, stop), self.cut(other, start, stop), strict=True):
            target.copy_(source)
        return self.run(spliced)

    def run(self, strip: Strip) -> StripRun:
        length = strip[0].size(self._dim)
        with self._trials.series():
            trial = self._trials.call(lambda: list(map(Tensor.clone, strip)), _ScoreWatcher)
            results = {
                f"output{path}": StripValues(_rows(tensor, self._dim), self._ratios[path], is_output=True)
                for path, tensor in Nest(trial.result).tensors.items()
            }
        from_end = self._dim % strip[0].ndim - strip[0].ndim
        for number, score in enumerate(trial.watcher.scores):
            size = score.size(from_end) if has_dim(score, from_end) else 0
            ratio = Fraction(size, length)
            # Scores are used only where they plainly lie as the input does.
            if size > 1 and ratio in (1, *self._ratios.values()):
                name = f"a value that is rounded or compared ({number})"
                results[name] = StripValues(_rows(score, from_end), ratio, is_output=False)
        return StripRun(strip, length, trial, results)


def _rows(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(dim, 0).clone(memory_format=torch.contiguous_format).view(tensor.size(dim), -1)


def _range_of(tensor: Tensor, dims: Sequence[int]) -> tuple[float, float]:
    if tensor.dtype == torch.bool or tensor.is_meta or not tensor.numel():
        return 0, 1
    index = [slice(None)] * tensor.ndim
    for dim in dims:
        index[dim] = slice(None, None, math.ceil(tensor.size(dim) / _SAMPLED_PLACES))
    sample = tensor[tuple(index)].real.float().nan_to_num(0, 0, 0)
    low, high = map(float, sample.aminmax())
    if low < high:
        return low, high
    return (min(0, low), max(0, low)) if low else (0, 1)
