"""Looks at each of torch's functions in a trial: undoes its side effects, and notes what speaks against a split."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leakcb.chunking.checks.aliasing import overlap
from leakcb.chunking.checks.noise import Silencer
from leakcb.chunking.checks.state import write_unseen
from leakcb.chunking.checks.watcher import is_in_place, run_plainly, tensors_in

# These take only a shape, a dtype or a device from a tensor.
_READS_NO_VALUES = ("new_", "_like", "_as", "__get__")
_READS_INTO_PYTHON = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__"})
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")
_CHANGES_NO_VALUES = frozenset({"requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_", "t_"})


class Witness:
    """Watches one call. `undo` gets whatever puts back the tensors that the call changes and did not make."""

    def __init__(
        self,
        chunk: Sequence[Tensor],
        undo: contextlib.ExitStack,
        *,
        lengths: Container[tuple[int, int]],
        out: Sequence[Tensor],
        weights: Sequence[Tensor],
        silent: bool,
    ) -> None:
        """`lengths` pairs the whole input's length with the chunk's, along each split dimension."""
        self._undo, self._lengths, self._out, self._weights = undo, lengths, out, weights
        self._run = Silencer().run if silent else run_plainly
        self._own = set(map(_storage, chunk))
        self._saved: set[Any] = set()
        self.dtypes: set[torch.dtype] = set()
        self.batch_norm = self.reads_out = self.communicates = False
        #: The storages of the tensors as long as the whole input, of which the call took a chunk's worth at the start.
        self.prefixes: set[int | None] = set()

    def run(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operands = list(tensors_in((*args, *kwargs.values())))
        foreign = [tensor for tensor in operands if _storage(tensor) not in self._own]
        self.communicates |= name.startswith(_COLLECTIVES)
        self._prepare_undoing(name, args, kwargs)
        if name == "batch_norm" and _storage(args[0]) in self._own:
            self.batch_norm |= _mixes_rows(args, kwargs)
        result = self._run(func, name, args, kwargs)
        if isinstance(result, RemovableHandle) and foreign:
            self._undo.callback(result.remove)
        results = list(tensors_in((result,)))
        known = set(map(_storage, operands)) if results else set()
        made = [tensor for tensor in results if _storage(tensor) not in known]
        if name not in ("as_tensor", "asarray", "__get__"):  # These may hand out memory that was there before.
            self._own.update(map(_storage, made))
        self.dtypes.update(tensor.dtype for tensor in results)
        if self._out and _reads_values(name, made):
            self.reads_out |= any(overlap(tensor, target) for tensor in foreign for target in self._out)
        if name in ("__getitem__", "narrow") and results and self._is_prefix(results[0], args[0]):
            self.prefixes.add(_storage(args[0]))
        return result

    def _prepare_undoing(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if name == "backward":
            self._set_gradients_aside()
        written = [kwargs.get("out")]
        if (is_in_place(name) and name not in _CHANGES_NO_VALUES) or kwargs.get("inplace"):
            written += args[:1]
        for tensor in tensors_in(written):
            storage = _storage(tensor)
            if storage is None or storage in self._own:
                continue
            if name == "__setitem__":  # The tensor may be a large table, of which a few rows are written.
                self._undo.callback(tensor.data.__setitem__, args[1], tensor.detach()[args[1]].clone())
            elif (place := (tensor.data_ptr(), tensor.shape, tensor.stride())) not in self._saved:
                self._saved.add(place)
                self._undo.callback(write_unseen, tensor, tensor.detach().clone())

    def _set_gradients_aside(self) -> None:
        for weight in self._weights:
            self._undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        self._weights = ()

    def _is_prefix(self, part: Tensor, whole: Tensor) -> bool:
        storage = _storage(whole)
        if storage is None or storage in self._own or part.ndim != whole.ndim or part.data_ptr() != whole.data_ptr():
            return False
        for dim, (short, long) in enumerate(zip(part.shape, whole.shape, strict=True)):
            # Where all the rows are the same, any of them will do.
            if short < long and (long, short) in self._lengths and varies(whole, dim):
                return True
        return False


def varies(tensor: Tensor, dim: int) -> bool:
    """Whether some two rows differ."""
    rows = tensor.size(dim)
    return not tensor.is_meta and not torch.equal(tensor.narrow(dim, 1, rows - 1), tensor.narrow(dim, 0, rows - 1))


def _reads_values(name: str, made: Sequence[Tensor]) -> bool:
    if name in _READS_INTO_PYTHON or is_in_place(name):
        return True
    return bool(made) and not any(part in name for part in _READS_NO_VALUES)


def _mixes_rows(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a `batch_norm` takes statistics across rows. Some models put the rows among its channels instead."""
    has_positions = len(args) > 5
    is_training = args[5] if has_positions else kwargs.get("training")
    running_mean = args[3 if has_positions else 1] if len(args) > 1 else kwargs.get("running_mean")
    return bool(is_training) and (running_mean is not None or args[0].size(0) > 1)


def _storage(tensor: Tensor) -> int | None:
    """None for a tensor without plain memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr() or None
    except (RuntimeError, ValueError):
        return None
