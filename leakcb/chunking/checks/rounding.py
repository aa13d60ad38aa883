"""Tells a real difference between two results from rounding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import torch
from torch import Tensor

# Kernels sum in an order that depends on the shape. Half precision rounds once a layer, after summing in single
# precision, so few of its last places are lost. Wider types lose more of theirs, and have them to spare.
_PLACES_IN_HALF, _PLACES_IN_SINGLE, _PLACES_IN_DOUBLE = 4, 500, 1_000_000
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
    coarsest = max((torch.finfo(dtype) for dtype in used), key=lambda info: info.eps)
    places = _PLACES_IN_HALF if coarsest.bits <= 16 else _PLACES_IN_SINGLE if coarsest.bits == 32 else _PLACES_IN_DOUBLE
    return places * min(coarsest.eps, torch.finfo(torch.bfloat16).eps)


def difference(a: Tensor, b: Tensor, tolerance: float) -> Difference | None:
    """None if `a` and `b`, which have one shape, differ only by rounding."""
    if a.is_meta or not a.numel() or (a.device == b.device and torch.equal(a, b)):
        return None
    largest = scale = 0.0
    count = 0
    wide = torch.complex128 if a.is_complex() else torch.float64
    for pieces in zip(a.flatten().split(_WINDOW_ELEMENTS), b.flatten().split(_WINDOW_ELEMENTS), strict=True):
        x, y = (piece.cpu().to(wide) for piece in pieces)
        differs = (x != y) & ~(x.isnan() & y.isnan())
        # Equal values set the scale only through their lower quartile, or a mask's -1e9 would excuse anything.
        sizes = x.abs().nan_to_num(0, 0)
        if (nonzero := sizes[sizes > 0]).numel():
            scale = max(scale, float(nonzero.kthvalue(1 + len(nonzero) // 4).values))
        if differs.any():
            count += int(differs.sum())
            scale = max(scale, float(sizes[differs].max()))
            largest = max(largest, float((x - y)[differs].abs().nan_to_num(math.inf, math.inf).max()))
    found = Difference(largest, scale, count / a.numel())
    if a.is_floating_point() or a.is_complex():
        return found if largest > tolerance * scale else None
    # Rounding flips a near tie in an argmax or a threshold, and then the size of the difference means nothing.
    return found if found.share > tolerance else None


def is_systematic(a: Tensor, b: Tensor, margin: float, dim: int) -> bool:
    """Whether the results differ in many elements, or at the same place in most rows."""
    wide = torch.complex128 if a.is_complex() else torch.float64
    x, y = (each.cpu().to(wide).movedim(dim, 0).reshape(each.size(dim), -1) for each in (a, b))
    is_exact = not (a.is_floating_point() or a.is_complex())
    differs = (x != y) & ~(x.isnan() & y.isnan()) & ~((x - y).abs() <= (0 if is_exact else margin))
    if differs.sum() < 2:
        return False
    shares = differs.double().mean(0)
    # Among the many places of a large output, a few rows agree somewhere by chance.
    by_chance = len(shares) * float(shares.mean()) ** (len(differs) // 2 + 1)
    return bool(shares.mean() > 0.25 or (shares.max() > 0.5 and (by_chance < 0.01 or shares.max() == 1 < len(x) - 2)))
