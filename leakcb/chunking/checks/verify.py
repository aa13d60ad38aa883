"""Checks a function on samples of the rows before the first chunk, and remembers what has passed."""

from __future__ import annotations

import collections
import copy
import dataclasses
import threading
import types
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from leakcb.chunking import columns
from leakcb.chunking.batch import Batch
from leakcb.chunking.callee import Callee
from leakcb.chunking.checks.lists import choose_columns
from leakcb.chunking.checks.refusal import Misfit, Refusal, Unrepeatable, depends_on_split
from leakcb.chunking.checks.sampling import Sample, samples
from leakcb.chunking.checks.trials import Manner, Trials
from leakcb.chunking.sizing import Sizer, log
from leakcb.support.oom_errors import is_out_of_memory

T = TypeVar("T")

# A sample has a sixteenth of the rows, within these bounds. More rows cost time and show nothing new.
_FEWEST_ROWS, _MOST_ROWS = 8, 32
# A sample may be two whole chunks only if they are this small.
_DOUBLED_ROWS = 16
_MAX_GROUP_SIZES = 8
# A loop's first calls are checked, and then one in this many, since new weights may show what the old ones hid.
_FIRST_CALLS, _CALLS_BETWEEN_CHECKS = 2, 200
_REMEMBERED = 256


@dataclasses.dataclass(frozen=True)
class ComparisonResult(Generic[T]):
    """What a comparison has learnt."""

    value: T
    #: Whether that holds for other data too.
    lasts: bool = False
    #: The columns that must be split.
    split: frozenset[str] = frozenset()
    #: How trials must be run, and the fewest rows that they are known to work with.
    manner: Manner = Manner.LIGHT
    fewest_rows: int = 0


class Comparison(Protocol[T]):
    """What one helper compares. Each method raises `Refusal` if the split changes the result."""

    #: So many ordinary rows are compared, however small the chunks are.
    fewest_rows: int

    def across_sizes(self, trials: Trials, sample: list[Sample]) -> ComparisonResult[T]:
        """Compare each sample with its parts."""

    def at_one_size(self, trials: Trials, sample: Sample) -> ComparisonResult[T]:
        """For a function that runs only on as many rows as this sample has, which may be one."""

    def unchecked(self) -> ComparisonResult[T]:
        """What is assumed of a function that cannot be compared."""


class Verifier(Generic[T]):
    """Finds a way to run trials that suits the function, and which of the columns it needs split."""

    _passed: collections.OrderedDict[int, tuple[int, ComparisonResult[Any]]] = collections.OrderedDict()  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(
        self, callee: Callee, batch: Batch, sizer: Sizer, comparison: Comparison[T], out: Sequence[Tensor] = ()
    ) -> None:
        self._callee, self._batch, self._sizer, self._comparison, self._out = callee, batch, sizer, comparison, out
        self._chunk_rows = sizer.next_rows(batch.rows)
        self._trials: Trials | None = None
        self._manner = Manner.LIGHT
        self.is_remembered = False
        #: The fewest rows that a trial is known to work with.
        self.fewest_rows = self._chunk_rows

    @property
    def trials(self) -> Trials:
        if self._trials is None:
            self._trials = Trials(self._callee, self._batch, self._out)
            self._trials.manner = self._manner
        return self._trials

    def verdict(self, *settings: Any, strict: bool = True, afresh: bool = False) -> T:
        """`settings` are whatever else the comparison depends on. Unless `strict`, nothing is refused."""
        batch = self._batch
        key = self._key_of(*settings, strict)
        with self._lock:
            calls, verdict = self._passed.pop(key, (0, None))
        is_due = afresh or calls < _FIRST_CALLS or calls % _CALLS_BETWEEN_CHECKS == 0
        self.is_remembered = verdict is not None and not is_due
        if verdict is None or is_due:
            verdict = self._check(strict)
        batch.split, self._manner = set(verdict.split), verdict.manner
        self.fewest_rows = min(verdict.fewest_rows or self._chunk_rows, batch.rows)
        # What an argument as long as the batch does to the result depends on each call's values.
        if verdict.lasts and not batch.whole_columns() and not batch.unsplit_arguments():
            with self._lock:
                self._passed[key] = (calls + 1, verdict)
                if len(self._passed) > _REMEMBERED:
                    self._passed.popitem(last=False)
        return verdict.value  # type: ignore[no-any-return]

    def _check(self, strict: bool) -> ComparisonResult[T]:
        unchecked = dataclasses.replace(self._comparison.unchecked(), split=frozenset(self._batch.columns))
        try:
            # If every trial fails, the first chunk will raise the function's own error, or be halved.
            verdict = choose_columns(self.trials, self._chunk_rows, self._with_columns) or unchecked
        except (Refusal, Misfit):
            if strict:
                raise
            verdict = dataclasses.replace(unchecked, lasts=True)
        self.trials.manner = verdict.manner
        if not self.trials.communicates:
            return verdict
        self._batch.split = set(verdict.split)
        self.trials.keep_step(range(verdict.fewest_rows or self._chunk_rows))
        return dataclasses.replace(verdict, lasts=True)  # All ranks must check on the same calls.

    def _key_of(self, *settings: Any) -> int:
        """Lengths are left out, since padded batches vary in them."""
        batch, references = self._batch, self._callee.references
        inputs = [(tensor.ndim, tensor.dtype, tensor.requires_grad) for tensor in (*batch.tensors, *batch.shared)]
        named = (*batch.all_names(), *batch.columns, *batch.whole_columns(), *batch.unsplit_arguments())
        sizes = (str(batch.dim), self._sizer.is_automatic or self._chunk_rows, *(tensor.dtype for tensor in self._out))
        modes = (torch.is_grad_enabled(), type(self._comparison))
        outline = references.outline
        if self._callee.is_sharded:  # The ranks must agree, and other settings may come from their own data.
            outline = [(id(module), module.training) for module in references.modules]
            outline += [each for each in references.outline if isinstance(each, types.CodeType)]
        return hash((*outline, *inputs, *named, *sizes, *modes, *settings))

    def _with_columns(self, split: Sequence[str]) -> ComparisonResult[T] | None:
        """None if no trial can be run with these columns split."""
        self._batch.split = set(split)
        trials = self.trials
        trials.manner = Manner.LIGHT
        while True:
            try:
                verdict = self._compare()
                return verdict and dataclasses.replace(verdict, split=frozenset(split), manner=trials.manner)
            except Unrepeatable:
                if trials.restore_variables():
                    continue
            finally:
                trials.whole = {}
            if self._callee.references.has_iterator:
                raise depends_on_split(
                    "the function gives another result each time, and draws from an iterator that trials have advanced",
                    "Pass what it draws as an input",
                )
            log.warning("leakcb: the split was not checked, since the function's noise cannot be repeated")
            return dataclasses.replace(self._comparison.unchecked(), split=frozenset(split))

    def _compare(self) -> ComparisonResult[T] | None:
        trials, first_chunk = self.trials, list(range(self._chunk_rows))
        size = self._sample_size()
        outcomes = [self._across_sizes(size, 1)] if size > 1 else []
        if outcomes and isinstance(outcomes[0], ComparisonResult):
            return outcomes[0]
        # Whatever fails on a real chunk too is for that chunk to raise.
        for trials.manner in Manner:
            if not (failure := trials.failure(first_chunk)):
                break
            if is_out_of_memory(failure):
                return None
        else:
            trials.refuse_unsplit_argument(failure)
            return None
        for unit in self._group_sizes() if size > 1 else ():
            outcomes.append(outcome := self._across_sizes(size, unit))
            if isinstance(outcome, ComparisonResult):
                return outcome
        half = len(first_chunk) // 2
        if not any(isinstance(outcome, Misfit) for outcome in outcomes):
            if not half:
                log.warning("leakcb: rows were not compared, since the function can be run on only one at a time")
            sample = Sample(first_chunk[:half], first_chunk[half:])
            outcomes = [trials.attempt(lambda: self._comparison.at_one_size(trials, sample))]
        for outcome in outcomes:
            if isinstance(outcome, Misfit):
                raise outcome
        return outcomes[0] if isinstance(outcomes[0], ComparisonResult) else None

    def _across_sizes(self, size: int, unit: int) -> ComparisonResult[T] | Exception:
        batch, trials = self._batch, self.trials
        chosen = samples(batch, size, unit, self._comparison.fewest_rows)
        if whole := batch.whole_columns():
            # The unsplit call would pair these entries with the sample's rows.
            order = [*chosen[0].rows, *range(len(chosen[0].rows), batch.rows)]
            trials.whole = {path: columns.take(column, order) for path, column in whole.items()}
        outcome = trials.attempt(lambda: self._comparison.across_sizes(trials, chosen))
        if isinstance(outcome, ComparisonResult):
            return dataclasses.replace(outcome, fewest_rows=len(chosen[0].first))
        if is_out_of_memory(outcome) and size >= 4 * unit:
            return self._across_sizes(size // 2, unit)
        return outcome

    def _sample_size(self) -> int:
        """As many rows as a chunk has, so that trials add nothing to the peak. One means that two do not fit."""
        batch, sizer = self._batch, copy.copy(self._sizer)
        rows = self._chunk_rows
        if sizer.is_measuring:
            with sizer.measure(rows, self._callee.devices, keeps_all=False):
                self.trials.failure(range(rows))
            if sizer.max_bytes and 2 * sizer.row_bytes > sizer.max_bytes:
                return 1
            rows = sizer.next_rows(batch.rows)
        wanted = min(max(_FEWEST_ROWS, batch.rows // 16), _MOST_ROWS)
        return max(2, min(rows, wanted))

    def _group_sizes(self) -> list[int]:
        """A function may take rows only in groups, as pairs or a clip's frames. A chunk then holds whole groups."""
        rows = self._chunk_rows
        sizes = [size for size in range(1, min(rows // 2, 1024) + 1) if rows % size == 0][:_MAX_GROUP_SIZES]
        sizes += [rows] if rows <= _DOUBLED_ROWS else []
        return [size for size in sizes if 2 * size <= self._batch.rows]
