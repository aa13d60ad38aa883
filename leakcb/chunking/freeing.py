"""Frees a tensor's memory while names for the tensor remain."""

from __future__ import annotations

import functools
import gc
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from leakcb.chunking.nesting import is_dense
from leakcb.chunking.owners import owner_of
from leakcb.support import torch_private
from leakcb.support.signals import pass_on_signals


def release(tensor: Tensor) -> int:
    """Free the storage of `tensor` now, whatever other names it has, and return the bytes freed.

    Any later use of the tensor raises RuntimeError. Releasing it again returns 0.

    Raises:
        RuntimeError: A view, a module, an optimizer, a pending backward or an owner outside torch still has the
            storage. Nothing is changed.
    """
    if isinstance(tensor, ReleasedTensor):
        return 0
    if not isinstance(tensor, Tensor):
        raise TypeError(f"release takes a tensor, not a {type(tensor).__name__}")
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wrapper or not is_dense(tensor):
        raise TypeError("release takes a dense tensor, not a sparse, nested or wrapper one; delete its names instead")
    _check_sole_owner(tensor)
    if owner := owner_of(tensor):
        raise RuntimeError(
            f"cannot release this tensor: it is {owner}, which still needs it. A call such as .to() or .float() "
            "returns the tensor itself when nothing changes. Release a clone, or take it from its owner first."
        )
    size = 0 if tensor.is_meta else tensor.untyped_storage().nbytes()
    # The storage is never resized or freed under anyone: the Python object is given an empty tensor to stand for,
    # and the old one dies of having no references.
    with torch.inference_mode(False):
        placeholder = torch.empty(0, device="meta").as_subclass(ReleasedTensor)
    kind = type(tensor)
    tensor.__class__ = ReleasedTensor
    if not torch_private.swap_contents(tensor, placeholder):
        tensor.__class__ = kind
        raise RuntimeError(
            "cannot release this tensor: torch still tracks it, as for retain_grad(); delete its names instead"
        )
    vars(tensor).clear()
    return size


class ReleasedTensor(Tensor):
    """What a released tensor becomes. Python calls stop at the first hook below; calls from C++ at the second."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.untyped_storage:  # Tools that add up every tensor in the process call this.
            return torch.UntypedStorage(0)
        return cls.__torch_dispatch__(func, types)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError("this tensor was freed by leakcb.release(); release it after its last use")

    def __repr__(self) -> str:  # type: ignore[override]
        return "<released tensor>"


def _check_sole_owner(tensor: Tensor) -> None:
    counts = _reference_counts(tensor)
    alone = _counts_when_alone(torch_private.view_base(tensor) is not None)
    if None in counts:
        raise RuntimeError(f"torch {torch.__version__} does not say what uses a storage; delete the names instead")
    if counts != alone:
        gc.collect()  # What shares the storage may be garbage in a cycle.
    if _reference_counts(tensor) != alone:
        try:
            from leakcb.heap.why_alive import sharers

            holders = "".join(f"\n  {path}" for path in sharers(tensor))
        except Exception as error:  # A search that fails must not hide the refusal.
            pass_on_signals(error)
            holders = ""
        raise RuntimeError(
            "cannot release this tensor: its storage is still needed by "
            + (f"these:{holders}" if holders else "a view, a pending backward, a NumPy array or a .grad attribute.")
            + "\nDelete or clone what shares it, and run backward and drop the loss first."
        )
    if not torch_private.owns_memory(tensor):
        raise RuntimeError(
            "cannot release this tensor: its memory belongs to a NumPy array, a mapped file or shared memory, "
            "which torch cannot free; delete every name for both instead"
        )


def _reference_counts(tensor: Tensor) -> tuple[int | None, ...]:
    """The references to the storage, and those to the tensors on it that are not Python names for `tensor`."""
    storage = tensor.untyped_storage()
    base = torch_private.view_base(tensor)
    counts = (
        torch_private.storage_use_count(storage),
        sys.getrefcount(storage),
        torch_private.tensor_use_count(tensor),
    )
    return counts if base is None else (*counts, torch_private.tensor_use_count(base), sys.getrefcount(base))


@functools.cache
def _counts_when_alone(is_view: bool) -> tuple[int | None, ...]:
    """The counts of a tensor that shares nothing. They are measured, as versions of torch and Python differ."""
    with torch.inference_mode(False):
        tensor = torch.empty(1, device="cpu")
        if is_view:
            tensor = tensor.view(1)
    return _reference_counts(tensor)
