"""How much an optimizer's state and a gradient can grow before that is more than their parameters explain."""

from __future__ import annotations

from typing import Any

import torch

from leakcb.heap import tensors, tree
from leakcb.heap.objects import Reader, is_a
from leakcb.leaks.holders.path_history import GrowingPath

# Three moments and a master copy in float32, for parameters in half precision.
_COPIES = 8
# Each parameter's entry also has a few objects, such as its count of steps.
_ENTRY_BYTES = 4096


def is_explained(reader: Reader, growing: GrowingPath, optimizer: torch.optim.Optimizer) -> bool:
    """State is made lazily, for each parameter once, and is a few times that parameter's size."""
    groups = [each for each in _listed(reader.variables(optimizer).get("param_groups")) if is_a(each, dict)]
    parameters = [each for group in groups for each in _listed(dict.get(group, "params")) if is_a(each, torch.Tensor)]
    sizes = [tensors.dense_bytes(each) for each in parameters]
    node = growing.node
    if is_a(node.example, torch.Tensor) and tensors.is_sparse(node.example):
        return fits_in_dense(growing)
    copies = _COPIES
    if is_a(optimizer, torch.optim.LBFGS):  # It keeps two vectors for each step of its history.
        copies += 2 * max((size for group in groups if type(size := dict.get(group, "history_size")) is int), default=0)
    return tree.all_bytes(growing.change()) <= copies * sum(sizes) + _ENTRY_BYTES * len(sizes)


def fits_in_dense(growing: GrowingPath) -> bool:
    """A sparse tensor that is larger than a dense one of its shape has the same rows again and again."""
    return tree.data_bytes(growing.change()) <= tensors.dense_bytes(growing.node.example)


def _listed(value: Any) -> list[Any]:
    return list.copy(value) if is_a(value, list) else []
