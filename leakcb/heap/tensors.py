"""The memory behind a tensor or an array, read without running a subclass's code or touching its graph."""

from __future__ import annotations

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from leakcb.heap import pages
from leakcb.heap.objects import Edge, is_a, of_class
from leakcb.support import torch_private
from leakcb.support.signals import pass_on_signals

OVERHEAD_BYTES = 400
"""The C++ and Python objects behind one tensor, measured on torch 2.13."""

_T: Any = torch.Tensor
_A: Any = np.ndarray
_COMPRESSED = {
    torch.sparse_csr: (_T.crow_indices, _T.col_indices),
    torch.sparse_bsr: (_T.crow_indices, _T.col_indices),
    torch.sparse_csc: (_T.ccol_indices, _T.row_indices),
    torch.sparse_bsc: (_T.ccol_indices, _T.row_indices),
}


class Block(NamedTuple):
    """One allocation. Its `key` is the same for every tensor and array that uses it."""

    key: int
    device: str
    size: int
    viewed: int
    """The bytes that this tensor covers."""
    sharers: int = 1
    """About how many tensors use the block."""
    shared_memory: bool = False
    address: int = 0
    """Where a block on the host starts; 0 if that is unknown, or if the block is too small for it to matter."""
    borrowed: bool = False
    """Whether the memory came from elsewhere, such as a memory-mapped file."""


def memory_name(device: torch.device) -> str:
    return {"cpu": "host", "mps": "mps"}.get(device.type) or str(device)


def blocks(tensor: torch.Tensor) -> list[Block]:
    """Call under `no_torch_function()`. A wrapper subclass has none: its inner tensors are its attributes."""
    try:
        if _dispatches(tensor) and not torch_private.has_own_data(tensor):
            return []
        if _T.layout.__get__(tensor) is torch.strided:
            return _dense(tensor)
        if parts := strided_parts(tensor):
            return [block._replace(sharers=1) for part in parts for block in _dense(part)]
        size = _T.numel(tensor) * _T.element_size(tensor)
        return [Block(id(tensor), "host", size, viewed=size)]
    except (RuntimeError, ValueError) as error:  # There is no storage inside a functorch transform.
        pass_on_signals(error)
        return []


def strided_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The tensor itself, or a sparse one's indices and values. An MKL-DNN tensor has no storage, and so no parts."""
    layout = _T.layout.__get__(tensor)
    if layout is torch.strided:
        return (tensor,)
    with torch.no_grad():
        if layout in _COMPRESSED:
            return tuple(part(tensor) for part in (*_COMPRESSED[layout], _T.values))
        return torch_private.sparse_coo_parts(tensor) if layout is torch.sparse_coo else ()


def bytes_by_memory(found: Iterable[torch.Tensor]) -> Counter[str]:
    """Each storage counts once."""
    sizes: Counter[str] = Counter()
    for block in {block.key: block for tensor in found for block in blocks(tensor)}.values():
        sizes[block.device] += block.size
    return sizes


def storage_witness(tensor: torch.Tensor) -> Callable[[], object] | None:
    """What gives None once the tensor's storage has been freed; None if it has no storage."""
    try:
        return weakref.ref(_T.untyped_storage(tensor))
    except RuntimeError as error:
        pass_on_signals(error)
        return None


def array_owner(array: Any) -> Any:
    """The array, or the object of another kind, that owns an array's memory."""
    while (base := _A.base.__get__(array)) is not None:
        if not is_a(base, np.ndarray):
            return base
        array = base
    return array


def array_block(array: Any) -> Block:
    """The block is empty if an object of another kind owns the memory, since it is counted there."""
    viewed = _A.nbytes.__get__(array)
    owner = array_owner(array)
    if not is_a(owner, np.ndarray):
        return Block(id(array), "host", size=0, viewed=viewed)
    address = _A.__array_interface__.__get__(owner)["data"][0]
    # Each view refers to the owner, and so do this function and the call to `getrefcount`.
    sharers = 1 if owner is array else max(1, sys.getrefcount(owner) - 2)
    borrowed = not _A.flags.__get__(owner).owndata
    return Block(address, "host", _A.nbytes.__get__(owner), viewed, sharers, address=address, borrowed=borrowed)


def has_graph(tensor: torch.Tensor) -> bool:
    """Reading `grad_fn` makes a lasting wrapper, and on a view even `is_leaf` can raise or create a node."""
    try:
        return requires_grad(tensor) and not _T.is_leaf.__get__(graph_owner(tensor))
    except RuntimeError as error:
        pass_on_signals(error)
        return False


def requires_grad(tensor: torch.Tensor) -> bool:
    return bool(_T.requires_grad.__get__(tensor))


def is_sparse(tensor: torch.Tensor) -> bool:
    return _T.layout.__get__(tensor) is torch.sparse_coo


def layout(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    """The shape, which is empty for a tensor that has no single one, and the bytes of an element."""
    try:
        return tuple(size for size in _T.size(tensor) if type(size) is int), _T.element_size(tensor)
    except RuntimeError as error:  # A nested tensor has no shape.
        pass_on_signals(error)
        return (), 1


def dense_bytes(tensor: torch.Tensor) -> int:
    shape, item_size = layout(tensor)
    return math.prod(shape) * item_size


def graph_owner(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which this one is a view, or else itself."""
    base = torch_private.view_base(tensor)
    return tensor if base is None else base


def hidden_edges(tensor: torch.Tensor) -> list[Edge]:
    """The references that the garbage collector does not list."""
    try:
        if not requires_grad(tensor):
            return []
        edges: list[Edge] = [(f".{name}", table) for name, table in torch_private.tensor_hook_tables(tensor)]
        if torch_private.view_base(tensor) is None and (_T.is_leaf.__get__(tensor) or _T.retains_grad.__get__(tensor)):
            edges.append((".grad", _T.grad.__get__(tensor)))
        return edges
    except RuntimeError as error:
        pass_on_signals(error)
        return []


def _dispatches(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that takes over torch's operators."""
    if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter:
        return False
    mro = of_class(type(tensor), "__mro__")
    own = (base for base in mro if base is not torch.Tensor and base is not torch.nn.Parameter)
    return any("__torch_dispatch__" in of_class(base, "__dict__") for base in own)


def _dense(tensor: torch.Tensor) -> list[Block]:
    storage = _T.untyped_storage(tensor)
    size, device = storage.nbytes(), storage.device
    if device.type == "meta" or not size:
        return []
    on_host = device.type == "cpu"
    # Memory from NumPy goes by its address, so that the array and the tensor count once.
    borrowed = on_host and not storage.resizable()
    key = storage.data_ptr() if borrowed else torch_private.storage_key(storage)
    # The storage object here is one of the users, and a view's base is another.
    is_view = torch_private.view_base(tensor) is not None
    sharers = max(1, (torch_private.storage_use_count(storage) or 2) - 1 - is_view)
    viewed = size if _dispatches(tensor) else min(size, _T.numel(tensor) * _T.element_size(tensor))
    address = torch_private.data_address(tensor) if on_host and size >= pages.MIN_BYTES else 0
    shared = borrowed and storage.is_shared()
    return [Block(key, memory_name(device), size, viewed, sharers, shared, address=address, borrowed=borrowed)]
