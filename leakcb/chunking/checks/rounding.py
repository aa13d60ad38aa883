"""Tells a real difference between two results from rounding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import torch
from torch import Tensor

# How many units of the last place may be lost, by a dtype's bits. Kernels sum in an order that depends on the shape.
# Half precision rounds once a layer, after summing in single precision, so it loses few. Wider types lose more.
_LOST_PLACES = {8: 4, 16: 4, 32: 500, 64: 1_000_000}
# Results are compared this many elements at a time, since the comparison takes several copies.
_WINDOW_ELEMENTS = 1 << 18


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest difference between two results, the size of their values, and the share of those that differ."""

    largest: float
    scale: float
    share: float

    def __str__(self) -> str:
        return f"by up to {self.largest:.3g} where values reach {self.scale:.3g}, in {self.share:.0%} of the elements"


def tolerance(dtypes: Iterable[torch.dtype], devices: Iterable[torch.device]) -> float:
    """The relative difference that rounding explains in a computation that passed through these dtypes."""
    used = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex} or {torch.float32}
    for kind in {device.type for device in devices}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            used.add(torch.get_autocast_dtype(kind))
        if kind == "cuda" and torch.float32 in used:
            used.add(torch.float16)  # Convolutions use TensorFloat-32, which is as precise as this.
    coarsest = max(map(torch.finfo, used), key=lambda info: info.eps)
    return _LOST_PLACES[coarsest.bits] * min(coarsest.eps, torch.finfo(torch.bfloat16).eps)


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def magnitudes(tensor: Tensor) -> Tensor:
    """The absolute values, with zero for those that are not finite."""
    return tensor.abs().nan_to_num(0, 0)


def differs(a: Tensor, b: Tensor, margin: Tensor | float | None = None) -> Tensor:
    """Which elements differ, or differ by more than `margin`. NaN equals NaN."""
    unequal = (a != b) & ~(a.isnan() & b.isnan())
    return unequal if margin is None else unequal & ~((a - b).abs() <= margin)


def difference(a: Tensor, b: Tensor, tolerance: float) -> Difference | None:
    """None if `a` and `b`, which have one shape, differ only by rounding."""
    if a.is_meta or not a.numel() or (a.device == b.device and torch.equal(a, b)):
        return None
    largest = scale = 0.0
    count = 0
    for pieces in zip(a.flatten().split(_WINDOW_ELEMENTS), b.flatten().split(_WINDOW_ELEMENTS), strict=True):
        x, y = map(_widened, pieces)
        unequal = differs(x, y)
        sizes = magnitudes(x)
        nonzero = sizes[sizes > 0]
        # Equal values set the scale only through their lower quartile, or a mask's -1e9 would hide any difference.
        if nonzero.numel():
            scale = max(scale, float(nonzero.kthvalue(1 + len(nonzero) // 4).values))
        if unequal.any():
            count += int(unequal.sum())
            scale = max(scale, float(sizes[unequal].max()))
            gaps = (x - y)[unequal].abs().nan_to_num(math.inf, math.inf)
            largest = max(largest, float(gaps.max()))
    found = Difference(largest, scale, count / a.numel())
    if is_continuous(a):
        return found if largest > tolerance * scale else None
    # Rounding flips a near tie in an argmax or a threshold, and then the size of the difference means nothing.
    return found if found.share > tolerance else None


def is_systematic(a: Tensor, b: Tensor, margin: float, dim: int) -> bool:
    """Whether the results differ in many elements, or at the same place in most rows."""
    rows = a.size(dim)
    unequal = differs(_widened(a), _widened(b), margin if is_continuous(a) else None)
    if unequal.sum() < 2:
        return False
    share_by_place = unequal.movedim(dim, 0).reshape(rows, -1).double().mean(0)
    overall = float(share_by_place.mean())
    worst = float(share_by_place.max())
    # Among the many places of a large output, most of a few rows differ somewhere by chance.
    chance = len(share_by_place) * overall ** (rows // 2 + 1)
    return overall > 0.25 or (worst > 0.5 and chance < 0.01) or (worst == 1 and rows > 3)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
