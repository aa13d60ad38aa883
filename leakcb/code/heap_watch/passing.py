"""Most of what a line allocates is freed on another. This takes that off both, and leaves what stays."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from leakcb.heap import objects, tensors
from leakcb.support import signals, torch_private
from leakcb.support.frames import Line

# An allocation is this much larger than its data at most: headers, alignment, and a tensor's C++ objects.
_OVERHEAD = 768
# A line that frees several things is compared with every combination of what this many lines have last allocated.
_COMBINED = 5
_MOST_UNMATCHED = 128
_MOST_STORAGES = 2048
# A batch is a few containers deep, and has few tensors.
_DEPTH, _MOST_ELEMENTS = 2, 32


@dataclass(eq=False, slots=True)
class LineRun:
    """One run of one line."""

    line: Line
    step: int
    size: int = 0
    """The bytes that it gained, less those that have been freed since."""
    matched: int = 0
    """The freed bytes that were known only by their size, which may be a coincidence."""
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    """Those of the tensors among the variables."""
    in_torch: bool = False
    """Whether it called torch's Python code, or made a tensor."""
    in_autograd: bool = False
    """Whether it added to a graph or ran backward. What a graph saves is in no variable, and seems to stay."""
    on_device: bool = False
    has_sparse: bool = False
    is_object: bool = False
    """Whether a tensor, an array or a buffer was seen to have those bytes."""


class _WeakStorage(NamedTuple):
    reference: StorageWeakRef
    size: int
    """Its bytes in the heap, once they have been taken off the run that made it."""
    maker: LineRun | None = None


class Passing:
    """Tensors are followed by weak references to their storages. Other allocations are matched with frees by size."""

    def __init__(self, least: float) -> None:
        self._least = least
        self._storages: dict[int, _WeakStorage] = {}
        self._new: dict[int, _WeakStorage] = {}
        self._buffer_sizes: list[int] = []
        self._unmatched: deque[LineRun] = deque(maxlen=_MOST_UNMATCHED)

    def note(self, values: Iterable[Any], run: LineRun) -> None:
        """These values are in variables during the run, or at its end."""
        if torch_private.operators_are_observed():
            return
        with torch_private.no_torch_function():
            for value in _with_elements(values):
                kind = type(value)
                if kind is torch.Tensor or kind is torch.nn.Parameter:
                    self._note_tensor(value, run)
                elif kind is np.ndarray:
                    self._buffer_sizes.append(value.nbytes)
                elif kind is bytes or kind is bytearray or kind is str:
                    self._buffer_sizes.append(len(value))

    def settle(self, run: LineRun) -> None:
        """The run has ended, and its size is the heap's change."""
        for key in [key for key, each in self._storages.items() if torch_private.has_expired(each.reference)]:
            run.size += self._storages.pop(key).size
        for key, (reference, size, _) in self._new.items():
            if not torch_private.has_expired(reference) and len(self._storages) < _MOST_STORAGES:
                maker = self._take_off(size, run)
                self._storages[key] = _WeakStorage(reference, size if maker else 0, maker)
        run.is_object = any(0 <= run.size - size <= _OVERHEAD for size in self._buffer_sizes)
        self._new = {}
        self._buffer_sizes = []
        if abs(run.size) >= self._least and not self._cancel(run):
            self._unmatched.append(run)

    def restore_kept(self, before_step: int) -> None:
        """Storages that were made before this step and are still alive have stayed after all."""
        for reference, size, maker in self._storages.values():
            if maker and maker.step < before_step and not torch_private.has_expired(reference):
                maker.size += size
                maker.is_object = True

    def _note_tensor(self, tensor: torch.Tensor, run: LineRun) -> None:
        with signals.suppress(RuntimeError):  # There is no storage inside a functorch transform.
            for part in tensors.strided_parts(tensor):
                storage = part.untyped_storage()
                run.shapes.append(tuple(part.size()))
                run.on_device |= not part.is_cpu
                run.has_sparse |= part is not tensor
                key = torch_private.storage_key(storage)
                # Memory that came from NumPy or from a worker is not resizable, and is not torch's allocation.
                if key not in self._storages and key not in self._new and storage.resizable():
                    self._new[key] = _WeakStorage(StorageWeakRef(storage), storage.nbytes() * part.is_cpu)

    def _take_off(self, size: int, current: LineRun) -> LineRun | None:
        """A tensor that a function returns reaches a variable some lines later, so earlier runs may have made it."""
        if size < self._least:
            return None
        large_enough = [run for run in (current, *reversed(self._unmatched)) if run.size >= size - _OVERHEAD]
        exact = (run for run in large_enough if run.size <= size + _OVERHEAD)
        maker = next(itertools.chain(exact, large_enough), None)
        if maker:
            maker.size -= size
            maker.in_torch = True
        return maker

    def _cancel(self, run: LineRun) -> bool:
        """Find the earlier runs that gained just what this one frees, or the reverse, and take it off them all."""
        opposite = [each for each in reversed(self._unmatched) if each.size * run.size < 0]
        opposite = [each for each in opposite if abs(each.size) >= self._least]
        by_line = defaultdict(list)
        for each in opposite:
            by_line[each.line, each.step].append(each)
        latest = list(by_line.values())[:_COMBINED]
        combined = (each for count in range(_COMBINED) for each in itertools.combinations(latest, count + 1))

        def left_over(group: Iterable[LineRun]) -> int:
            return run.size + sum(each.size for each in group)

        groups = itertools.chain(zip(opposite), (tuple(itertools.chain(*each)) for each in combined))
        best = min(groups, key=lambda group: abs(left_over(group)), default=())
        if not best or abs(left_over(best)) > _OVERHEAD + abs(run.size) // 256:
            return False
        for each in best:
            run.size += each.size
            run.matched -= each.size
            each.matched += each.size
            each.size = 0
        return True


def _with_elements(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[Any]:
    for value in values:
        yield value
        base: Any = next((each for each in (dict, list, tuple) if objects.is_a(value, each)), None)
        if base and depth and base.__len__(value) <= _MOST_ELEMENTS:
            elements = dict.values(value) if base is dict else base.__iter__(value)
            yield from _with_elements(list(elements), depth - 1)
