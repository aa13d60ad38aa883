"""Runs the function on thin strips of made-up values, to see which outputs a part of the input affects."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.checks.watcher import Runner, Watcher
from leakcb.chunking.nesting import Nest
from leakcb.chunking.tiles.probing import Geometry

# An input's range is taken from about this many places along each tiled dimension.
_SAMPLED_PLACES = 24
_MAX_SCORES = 4


@dataclasses.dataclass
class StripResult:
    """A result, with a row for each of its places along the strip."""

    values: Tensor
    #: Its places for each of the input's.
    ratio: Fraction

    def between(self, start: int, stop: int | None) -> Tensor:
        return self.values[int(start * self.ratio) : None if stop is None else int(stop * self.ratio)]


@dataclasses.dataclass
class StripResponse:
    outputs: dict[str, StripResult]
    #: What an argmax or a threshold was given. It shows an influence that is too weak to change the outcome.
    scores: dict[str, StripResult]
    trial: Trial

    @property
    def lines(self) -> dict[str, StripResult]:
        return {**self.outputs, **self.scores}


class _Scores(Watcher):
    """Keeps the last few floating-point tensors that were turned into integers or truth values."""

    def __init__(self, _: Sequence[Tensor], run: Runner) -> None:
        super().__init__(run)
        self.kept: list[Tensor] = []

    def see(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self.run(func, name, args, kwargs)
        last = result[-1] if isinstance(result, tuple) and result else result
        if not (args and isinstance(args[0], Tensor) and isinstance(last, Tensor)) or args[0].is_nested:
            return result
        if not _is_continuous(args[0]) or name.startswith("new_") or name.endswith("_like"):
            return result
        if _is_continuous(last) and name not in ("round", "floor", "ceil", "sign", "trunc"):
            return result
        self.kept = [*self.kept, args[0].clone()][-_MAX_SCORES:]
        # NaN as an index would be out of range, which a GPU does not recover from.
        return result if name not in ("to", "long", "int", "type") else result.masked_fill(args[0].isnan(), 0)


class Strips:
    """Strips along one tiled dimension. Real values would not do: a flat background hides how far a model reads."""

    def __init__(self, trials: Trials, geometry: Geometry, index: int) -> None:
        self.trials, self._geometry, self._index = trials, geometry, index
        self._batch = trials.batch
        self._dim = self._batch.dims[index]
        self._generator = torch.Generator().manual_seed(index)
        self._ranges = [_range_of(tensor, self._batch.dims) for tensor in self._batch.tensors]
        #: The strip's sides along the other dimensions.
        self.sides = list(geometry.sides)

    def noise(self, length: int) -> list[Tensor]:
        """Values from each input's range."""
        sides = [length if index == self._index else side for index, side in enumerate(self.sides)]
        made = []
        for tensor, (low, high) in zip(self._batch.tensors, self._ranges, strict=True):
            shape = list(tensor.shape)
            for dim, side in zip(self._batch.dims, sides, strict=True):
                shape[dim] = side
            unit = torch.rand(shape, generator=self._generator, device="cpu")
            values = low + unit * (high - low) if _is_continuous(tensor) else (low + unit * (high + 1 - low)).floor()
            made.append(values.clamp(low, high).to(self._batch.device or tensor.device, tensor.dtype))
        return made

    def filled(self, strip: Sequence[Tensor], level: float) -> list[Tensor]:
        """Like `noise`, but with floating-point inputs at one level: 0 is the least value, and 1 the greatest."""
        noise = self.noise(strip[0].size(self._dim))
        pairs = zip(noise, self._ranges, strict=True)
        return [each.fill_(low + level * (high - low)) if _is_continuous(each) else each for each, (low, high) in pairs]

    def spliced(self, strip: Sequence[Tensor], other: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        copies = [tensor.clone() for tensor in strip]
        for target, source in zip(self.cut(copies, start, stop), self.cut(other, start, stop), strict=True):
            target.copy_(source)
        return copies

    def cut(self, strip: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        return [tensor.narrow(self._dim, start, stop - start) for tensor in strip]

    def run(self, strip: Sequence[Tensor]) -> StripResponse:
        length = strip[0].size(self._dim)
        with self.trials.series():
            trial = self.trials.call(lambda: [tensor.clone() for tensor in strip], _Scores)
            outputs = {
                f"output{path}": StripResult(_rows(tensor, self._dim), self._geometry.scales[path][self._index].ratio)
                for path, tensor in Nest(trial.result).tensors.items()
            }
        scores, from_end = {}, self._dim % strip[0].ndim - strip[0].ndim
        for number, tensor in enumerate(reversed(trial.mode.kept)):
            size = tensor.size(from_end) if tensor.ndim >= -from_end else 0
            # Scores are used only where they plainly lie as the input does.
            if size > 1 and (ratio := Fraction(size, length)) in {1, *(line.ratio for line in outputs.values())}:
                scores[f"a value that is rounded or compared ({number})"] = StripResult(_rows(tensor, from_end), ratio)
        return StripResponse(outputs, scores, trial)


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _rows(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(dim, 0).clone(memory_format=torch.contiguous_format).view(tensor.size(dim), -1)


def _range_of(tensor: Tensor, dims: Sequence[int]) -> tuple[float, float]:
    index = [slice(None)] * tensor.ndim
    for dim in dims:
        index[dim] = slice(None, None, math.ceil(tensor.size(dim) / _SAMPLED_PLACES))
    if tensor.dtype == torch.bool or tensor.is_meta or not tensor.numel():
        return 0, 1
    sample = tensor[tuple(index)]
    sample = (sample.real if sample.is_complex() else sample).float().nan_to_num(0, 0, 0)
    low, high = float(sample.min()), float(sample.max())
    if low < high:
        return low, high
    return (0, 1) if not low else (min(0, low), max(0, low))
