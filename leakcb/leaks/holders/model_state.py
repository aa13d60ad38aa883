"""Growth that belongs to the model: optimizer state appears lazily, and layers may be added or unfrozen."""

from __future__ import annotations

from typing import Any

import torch

from leakcb.heap import tensors, tree
from leakcb.heap.objects import Reader, is_a
from leakcb.leaks.holders.groups import HolderGroup
from leakcb.leaks.holders.path_history import GrowingPath

# Three moments and a master copy in float32, for parameters in half precision.
_COPIES = 8
# Each parameter's entry also has a few objects, such as its count of steps.
_ENTRY_BYTES = 4096


def is_model_state(reader: Reader, group: HolderGroup) -> bool:
    lead = group.lead
    label, node = lead.path[-1], lead.node
    optimizers = [each.owner for each in lead.nodes if is_a(each.owner, torch.optim.Optimizer)]
    if optimizers and "hooks" not in str(label):
        is_users_attribute = tree.is_users(node.owner) and label != ".state"
        return not is_users_attribute and _fits_parameters(reader, lead, optimizers[-1])
    if label == ".grad" and is_a(node.example, torch.Tensor):
        return _fits_in_dense(lead)
    return is_a(node.example, torch.nn.Module) and any(key[1:] == (tree.PARAMETERS,) for key in group.change)


def _fits_parameters(reader: Reader, growing: GrowingPath, optimizer: torch.optim.Optimizer) -> bool:
    """State is made once for each parameter, and is a few times that parameter's size."""
    state = growing.node.example
    if is_a(state, torch.Tensor) and tensors.is_sparse(state):
        return _fits_in_dense(growing)
    groups = _items(reader.variables(optimizer).get("param_groups"), dict)
    parameters = [each for group in groups for each in _items(dict.get(group, "params"), torch.Tensor)]
    copies = _COPIES
    if is_a(optimizer, torch.optim.LBFGS):  # It keeps two vectors for each step of its history.
        histories = [dict.get(group, "history_size") for group in groups]
        copies += 2 * max(_items(histories, int), default=0)
    allowed = sum(copies * tensors.dense_bytes(each) + _ENTRY_BYTES for each in parameters)
    return tree.all_bytes(growing.change()) <= allowed


def _fits_in_dense(growing: GrowingPath) -> bool:
    """A sparse tensor that is larger than a dense one of its shape has the same rows again and again."""
    return tree.data_bytes(growing.change()) <= tensors.dense_bytes(growing.node.example)


def _items(value: Any, cls: type) -> list[Any]:
    """A list's items of one class, read without calling any method of the user's."""
    items = list.copy(value) if is_a(value, list) else []
    return [each for each in items if is_a(each, cls)]
