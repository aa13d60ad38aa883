"""Runs each torch call of a trial: arranges for its writes to be undone, and notes what speaks against a split."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leakcb.chunking.checks.aliasing import overlap
from leakcb.chunking.checks.noise import NoiseFreeRunner
from leakcb.chunking.checks.state import write_uncounted
from leakcb.chunking.checks.watcher import TorchCall, copies_only_shape, is_in_place, tensors_in

_READS_INTO_PYTHON = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__"})
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")
_CHANGES_NO_VALUES = frozenset({"requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_", "t_"})


class TrialGuard:
    """A trial owns its chunk and the tensors that it makes. Any other tensor is the program's, and must be put back."""

    def __init__(self, out: Sequence[Tensor], weights: list[Tensor]) -> None:
        self.out = out
        self.weights = weights
        #: Gets the callbacks that put back the program's tensors and remove the hooks that a trial set on them.
        self.undo = contextlib.ExitStack()
        # These four say what any trial so far has done.
        self.dtypes: set[torch.dtype] = set()
        self.uses_batch_statistics = False
        self.reads_out = False
        self.communicates = False

    def begin(self, chunk: Sequence[Tensor], lengths: Container[tuple[int, int]], without_noise: bool) -> None:
        """Start a trial. `lengths` pairs the whole input's length with the chunk's, along each split dimension."""
        self._lengths = lengths
        self._run = NoiseFreeRunner().run if without_noise else TorchCall.run
        self._owned = set(map(_storage, chunk))
        self._saved: set[Any] = set()
        self._unsaved_gradients = self.weights
        #: The storages of the program's tensors that are as long as the input, and whose first rows the trial took.
        self.prefixes: set[int | None] = set()

    def run(self, call: TorchCall) -> Any:
        name = call.name
        operands = call.operands()
        storages = list(map(_storage, operands))
        foreign = [each for each, storage in zip(operands, storages, strict=True) if storage not in self._owned]
        self.communicates |= name.startswith(_COLLECTIVES)
        if foreign or name == "backward":
            self._save_what_is_written(call)
        if name == "batch_norm" and storages[0] in self._owned:
            self.uses_batch_statistics |= _mixes_rows(call)
        result = self._run(call)
        if isinstance(result, RemovableHandle) and foreign:
            self.undo.callback(result.remove)
        results = tensors_in([result])
        self.dtypes.update([tensor.dtype for tensor in results])
        made = set(map(_storage, results)).difference(storages)
        if name not in ("as_tensor", "asarray", "__get__"):  # These may hand out memory that was there before.
            self._owned |= made
        if self.out and _reads_values(name, bool(made)):
            self.reads_out |= any(overlap(tensor, target) for tensor in foreign for target in self.out)
        if name in ("__getitem__", "narrow") and results and self._is_prefix(results[0], operands[0]):
            self.prefixes.add(storages[0])
        return result

    def _save_what_is_written(self, call: TorchCall) -> None:
        if call.name == "backward":
            for weight in self._unsaved_gradients:
                self.undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            self._unsaved_gradients = []
        written = [call.kwargs.get("out")]
        if (is_in_place(call.name) and call.name not in _CHANGES_NO_VALUES) or call.kwargs.get("inplace"):
            written += call.args[:1]
        for tensor in filter(self._is_foreign, tensors_in(written)):
            place = (tensor.data_ptr(), tensor.shape, tensor.stride())
            if call.name == "__setitem__":  # The tensor may be a large table, of which a few rows are written.
                index = call.args[1]
                self.undo.callback(tensor.data.__setitem__, index, tensor.detach()[index].clone())
            elif place not in self._saved:
                self._saved.add(place)
                self.undo.callback(write_uncounted, tensor, tensor.detach().clone())

    def _is_foreign(self, tensor: Tensor) -> bool:
        storage = _storage(tensor)
        return storage is not None and storage not in self._owned

    def _is_prefix(self, part: Tensor, whole: Tensor) -> bool:
        if not self._is_foreign(whole) or part.ndim != whole.ndim or part.data_ptr() != whole.data_ptr():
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


def _reads_values(name: str, makes_a_tensor: bool) -> bool:
    if name in _READS_INTO_PYTHON or is_in_place(name):
        return True
    return makes_a_tensor and not (copies_only_shape(name) or name.endswith(("_as", "__get__")))


def _mixes_rows(call: TorchCall) -> bool:
    """Whether a `batch_norm` takes statistics across rows. Some models put the rows among its channels instead."""
    # torch.batch_norm takes all by position, and has the weight and the bias before the running statistics.
    running_mean = call.argument(3 if len(call.args) > 5 else 1, "running_mean")
    return bool(call.argument(5, "training")) and (running_mean is not None or call.args[0].size(0) > 1)


def _storage(tensor: Tensor) -> int | None:
    """None for a tensor without plain memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr() or None
    except (RuntimeError, ValueError):
        return None
