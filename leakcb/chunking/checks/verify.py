"""`verify=True`: computes a sample under two splits, and refuses a result that depends on the split."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.tracing import Spread
from leakcb.chunking.checks.watching import Watcher, class_name
from leakcb.chunking.modules import bypassing
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout, check_rows
from leakcb.chunking.sizing import Sizer

# More rows than this cost time and show nothing new.
_SAMPLE_ROWS = 32


class DependsOnSplitError(ValueError):
    """Two splits of the same sample gave different results."""


class Verifier:
    """Runs the function on samples, leaving the inputs and the random state as they were, and compares results."""

    def __init__(self, fn: Callable[..., Any], batch: Batch, watcher: Watcher, devices: set[torch.device]) -> None:
        self._fn, self._batch, self._watcher, self._devices = fn, batch, watcher, devices
        self._dtypes: set[torch.dtype] = set()
        self._is_random = self._has_batch_norm = False
        self._spread: Spread | None = None

    def run(self, copies: list[Tensor], dims: Sequence[int], call: Callable[..., Any] | None = None) -> Nest:
        """The function's result for `copies`, which it may change."""
        writes, watcher = self._batch.write_counts(), self._watcher
        tiles = self._batch.overlaps is not None
        # DDP's other ranks need not make these calls.
        with (
            torch.no_grad(),
            bypassing(watcher.wrappers),
            self._same_random_state(),
            watcher.tracing(copies, dims, tiles=tiles) as trace,
        ):
            result = (call or self._batch.call)(self._fn, copies)
        self._dtypes |= trace.dtypes
        self._is_random |= trace.dropout
        self._has_batch_norm |= trace.batch_norm
        self._spread = trace.spread_of(result)
        if writes != self._batch.write_counts():
            raise ValueError("verify: the function changes a tensor in kwargs, so each chunk depends on those before")
        return Nest(result)

    def compare(self, path: str, first: Tensor, second: Tensor, splits: str) -> None:
        if first.shape != second.shape:
            raise self.refusal(f"output{path} has shape {tuple(first.shape)} or {tuple(second.shape)} {splits}")
        parameters = (each for module in self._watcher.ran.values() for each in module.parameters(recurse=False))
        dtypes = {first.dtype, *self._dtypes, *(parameter.dtype for parameter in parameters)}
        if found := rounding.difference(first, second, rounding.tolerance(dtypes, {first.device, *self._devices})):
            raise self.refusal(f"output{path} differs {found}, {splits}")

    def refusal(self, problem: str) -> ValueError:
        return DependsOnSplitError(f"the result depends on the split: {problem}. Likely reason: {self._reason()}")

    def uses_batch_norm(self) -> bool:
        return self._has_batch_norm or self._watcher.batch_norm() is not None

    def _reason(self) -> str:
        spread, overlaps = self._spread, self._batch.overlaps
        if self.uses_batch_norm():
            name = "BatchNorm" if (module := self._watcher.batch_norm()) is None else class_name(module)
            return f"{name} takes its statistics from each chunk; put it in eval mode, as module= does"
        if self._is_random:
            return "the function draws random numbers, as dropout does in training mode; module= puts it in eval mode"
        if spread and spread.spanned_by:
            return f"{spread.spanned_by} makes each element depend on its whole tile or chunk, which no overlap mends"
        if suspect := self._batch.unsplit_rows():
            return f"{suspect} has one entry a row but is not split; pass it as a tensor among the inputs"
        needed = math.ceil(max(spread.reach, default=0)) if spread else 0
        if needed > min(overlaps or [0]):
            return f"a convolution or another layer reads across the seams; pass at least overlap={needed}"
        if overlaps is not None:
            return (
                "the overlap is smaller than the context that a convolution or another step reads, or the function "
                "normalises over a tile, or chunk_size and overlap are not multiples of a stride inside it"
            )
        return (
            "rows depend on each other or on their place in the chunk, as with a mean, a softmax or attention along "
            f"dim {self._batch.dim}; split along another dim, or do that step outside the function"
        )

    @contextlib.contextmanager
    def _same_random_state(self) -> Iterator[None]:
        """Undo the block's draws, so that `verify` changes no later result."""
        sources: list[tuple[Callable[[], Tensor], Callable[[Tensor], object]]] = [
            (generator.get_state, generator.set_state)
            for generator in (torch.default_generator, *self._watcher.references.generators)
        ]
        for device in self._devices:
            if device.type != "cpu" and hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
                read, write = module.get_rng_state, module.set_rng_state  # type: ignore[union-attr]
                sources.append((functools.partial(read, device), functools.partial(write, device=device)))
        states = [read() for read, _ in sources]
        try:
            yield
        finally:
            for (read, write), state in zip(sources, states, strict=True):
                self._is_random |= not torch.equal(read(), state)
                write(state)


def verify_rows(
    verifier: Verifier, batch: Batch, sizer: Sizer, devices: set[torch.device]
) -> Callable[[Any], None] | None:
    """Compare a chunk's worth of rows with the same rows in two parts.

    Where chunks have one row, the first part is the real first chunk: its result must be given to what is returned.
    """
    dim, sizer = batch.dim, copy.copy(sizer)
    dims = [dim] if batch.tensors and dim % batch.tensors[0].ndim else []

    def run(rows: Sequence[int]) -> Nest:
        return verifier.run(batch.take(rows), dims, functools.partial(batch.call_on, rows))

    def compare(part: Nest, start: int, stop: int) -> None:
        splits = f"between a chunk of {len(rows)} rows and one of {stop - start}"
        layout.check_structure(part)
        for path, tensor in whole.tensors.items():
            verifier.compare(path, tensor.narrow(dim, start, stop - start), part.tensors[path], splits)

    parts: dict[tuple[int, int], Nest] = {}
    count = min(sizer.next_rows(batch.rows), _SAMPLE_ROWS)
    # The parts are unequal, or a pattern that repeats could look the same in both splits.
    cut = max(1, (count - 1) // 2)
    if sizer.is_measuring:
        # Nothing is known of a row's size yet, so the first part is as small as a first chunk, and sizes the sample.
        cut = min(count, batch.rows - 1)
        with sizer.measure(cut, devices, keeps_all=False):
            parts[0, cut] = run(range(cut))
        count = min(sizer.next_rows(batch.rows), _SAMPLE_ROWS)
    # The rest is spread over the batch, since neighbours are often alike, or all padding.
    others = max(1, count - cut)
    rows = [*range(cut), *(cut + (2 * index + 1) * (batch.rows - cut) // (2 * others) for index in range(others))]
    whole = run(rows)
    if verifier.uses_batch_norm() and min(cut, others) == 1:  # BatchNorm may not even accept one row.
        raise verifier.refusal("a row's result changes with the other rows in its chunk")
    layout = Layout(whole, [dim])
    check_rows(whole, dim, len(rows))
    parts[cut, len(rows)] = run(rows[cut:])
    if (0, cut) not in parts and count > 1:
        parts[0, cut] = run(rows[:cut])
    for (start, stop), part in parts.items():
        compare(part, start, stop)
    return None if (0, cut) in parts else lambda result: compare(Nest(result), 0, 1)
