"""Whether tensors occupy the same bytes. Addresses are compared, since two storages may wrap one buffer."""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leakcb.chunking.nesting import LAZY_TENSORS, has_dim, is_dense

# Exact overlap is NP-hard. Slices and transposes are settled at once; what takes more steps counts as overlapping.
_MAX_WORK = 100_000
_TooHard = getattr(np, "exceptions", np).TooHardError  # type: ignore[union-attr]


def overlap(a: Any, b: Tensor) -> bool:
    """Whether some byte belongs to both. `a` is a tensor or a NumPy array."""
    is_tensor = isinstance(a, Tensor)
    if b.device != (a.device if is_tensor else torch.device("cpu")):
        return False
    first = _addresses(a) if is_tensor else a
    second = _addresses(b)
    if first is None or second is None:
        return a is b
    try:
        return bool(np.shares_memory(first, second, _MAX_WORK))  # type: ignore[arg-type]
    except (_TooHard, OverflowError):
        return True


def any_overlap(some: Iterable[Any], others: Sequence[Tensor]) -> bool:
    return any(overlap(one, other) for one in some for other in others)


def overwrites_later_rows(out: Tensor, source: Tensor, dim: int) -> bool:
    """Whether writing some row of `out` changes a later row of `source`."""
    rows = source.size(dim)
    if rows < 2 or not has_dim(out, dim) or not overlap(out, source):
        return False
    if out.stride(dim) * out.element_size() != source.stride(dim) * source.element_size():
        return True
    # The two advance by the same step, so whatever holds for the first row of `out` holds for each.
    return overlap(out.narrow(dim, 0, 1), source.narrow(dim, 1, rows - 1))


def same_elements(a: Tensor, b: Tensor) -> bool:
    first = _addresses(a)
    second = _addresses(b)
    if first is None or second is None:
        return a is b
    return a.device == b.device and first.__array_interface__ == second.__array_interface__


def check_out(out: Mapping[str, Tensor], shared: Iterable[Tensor]) -> None:
    """Refuse an `out` that overwrites itself, or a tensor that every chunk reads."""
    for path, target in out.items():
        if _overlaps_itself(target):
            raise ValueError(f"several elements of out{path} are one place in memory, as after expand(); pass a clone")
        if any_overlap(shared, [target]):
            raise ValueError(
                f"out{path} has memory that is also in kwargs, so later chunks would read updated values; "
                "put a clone in kwargs"
            )
    for (path, target), (other_path, other) in itertools.combinations(out.items(), 2):
        if overlap(target, other):
            raise ValueError(f"out{path} and out{other_path} overlap, so one would overwrite the other; pass a clone")


def _overlaps_itself(tensor: Tensor) -> bool:
    return any(
        size > 1 and overlap(tensor.narrow(dim, 0, 1), tensor.narrow(dim, 1, size - 1))
        for dim, size in enumerate(tensor.shape)
    )


def _addresses(tensor: Tensor) -> np.ndarray[Any, Any] | None:
    """An array over the tensor's addresses, for NumPy to reason about. It is never read: they may be a device's."""
    if type(tensor) in LAZY_TENSORS or not is_dense(tensor) or tensor.is_meta or not tensor.numel():
        return None
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # A wrapper subclass, or a tensor inside vmap, has no memory of its own.
        return None
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)) if address else None
