"""Lazy iteration over a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from leakcb.chunking.nesting import has_dim, is_dense

# Making this many views in one call is as fast as making all of them, and takes little memory.
_WINDOW_ROWS = 512


def iter_rows(tensor: Tensor, dim: int = 0) -> Iterator[Tensor]:
    """Yield the views that `tensor.unbind(dim)` returns, without building them all first.

    `for row in tensor` makes every row before the first turn of the loop, at some 600 bytes each.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"iter_rows takes a tensor, not a {type(tensor).__name__}")
    if not has_dim(tensor, dim):
        raise IndexError(f"dim is {dim}, but the tensor has {tensor.ndim} dimensions")
    rows = tensor.size(dim)
    if not is_dense(tensor):
        return (tensor.select(dim, row) for row in range(rows))
    windows: Iterable[Tensor]
    if tensor.requires_grad and torch.is_grad_enabled():
        # The backward of each `narrow` would fill a gradient as large as the whole tensor.
        windows = tensor.split(_WINDOW_ROWS, dim)
    else:
        windows = (tensor.narrow(dim, row, min(_WINDOW_ROWS, rows - row)) for row in range(0, rows, _WINDOW_ROWS))
    return itertools.chain.from_iterable(window.unbind(dim) for window in windows)
