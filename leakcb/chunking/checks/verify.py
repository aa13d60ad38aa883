"""Checks a function on samples of the rows before the first chunk, and remembers what has passed."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
import threading
import types
from collections.abc import Sequence
from typing import Any

import torch

from leakcb.chunking import columns
from leakcb.chunking.checks.lists import choose_columns
from leakcb.chunking.checks.refusal import OutputMismatch, Refusal, Unrepeatable, depends_on_split
from leakcb.chunking.checks.sampling import RowSample, samples
from leakcb.chunking.checks.trials import TrialMode, Trials
from leakcb.chunking.loop import RowJob
from leakcb.chunking.sizing import log
from leakcb.support.oom_errors import is_out_of_memory

# A sample has a sixteenth of the rows, within these bounds. More rows cost time and show nothing new.
_FEWEST_ROWS = 8
_MOST_ROWS = 32
# A sample may be two whole chunks only if they are this small.
_DOUBLED_ROWS = 16
_MAX_GROUP_SIZES = 8
# A loop's first calls are checked, and then one in so many, since new weights may show what the old ones hid.
_FIRST_CALLS = 2
_CALLS_BETWEEN_CHECKS = 200
_MAX_REMEMBERED = 256


@dataclasses.dataclass
class CheckResult:
    #: What the comparison has learnt, or None if nothing could be compared.
    value: Any = None
    #: Whether that holds for other data too, so that it can be remembered.
    lasts: bool = False
    #: The columns that must be split.
    split: Sequence[str] = ()
    #: How trials must be run, and the fewest rows that they are known to work with.
    mode: TrialMode = TrialMode.LIGHT
    fewest_rows: int = 0


# For each computation, how often it has been called and its last result. The one used longest ago comes first.
_passed: dict[int, tuple[int, CheckResult]] = {}
_lock = threading.Lock()


class SplitCheck(abc.ABC):
    """Finds trials that the function can run, and the columns that it needs split. A subclass compares the results."""

    #: So many ordinary rows are compared, however small the chunks are.
    ordinary_rows = 0

    def __init__(self, job: RowJob) -> None:
        self.job = job
        self.batch = job.batch
        self.is_remembered = False
        self._chunk_rows = job.sizer.next_rows(job.batch.rows)
        self._mismatches: list[str] = []

    @functools.cached_property
    def trials(self) -> Trials:
        return Trials(self.job)

    @abc.abstractmethod
    def across_sizes(self, chosen: list[RowSample]) -> CheckResult:
        """Compare each sample with its parts. Raise `Refusal` if the split changes the result."""

    @abc.abstractmethod
    def at_one_size(self, sample: RowSample) -> CheckResult:
        """Do what can be done for a function that runs only on as many rows as this sample has, which may be one."""

    def run(self, *settings: Any, afresh: bool = False) -> CheckResult:
        """Check the job, unless an earlier call's check covers it. `settings` are what else the result depends on."""
        batch = self.batch
        unsplit = [*batch.whole_columns(), *batch.unsplit_arguments()]
        key = self._key(*settings, *unsplit)
        with _lock:
            calls, result = _passed.pop(key, (0, CheckResult()))
        self.is_remembered = not afresh and calls >= _FIRST_CALLS and calls % _CALLS_BETWEEN_CHECKS != 0
        if not self.is_remembered:
            result = self._check()
        batch.split = result.split
        # What an unsplit argument as long as the batch does to the result depends on each call's values.
        if result.lasts and not unsplit and not batch.whole_columns():
            with _lock:
                _passed[key] = (calls + 1, result)
                if len(_passed) > _MAX_REMEMBERED:
                    del _passed[next(iter(_passed))]
        return result

    def small_chunk(self, result: CheckResult) -> range:
        """Set the trials up as they were for `result`, and return few rows that they work with."""
        self.trials.mode = result.mode
        self.batch.split = result.split
        return range(min(result.fewest_rows or self._chunk_rows, self.batch.rows))

    def _key(self, *settings: Any) -> int:
        """Equal for calls of the same computation. Lengths are left out, since padded batches vary in them."""
        job = self.job
        batch = self.batch
        references = job.callee.references
        code = references.signature
        if job.callee.is_sharded:  # The ranks must agree, and other settings may come from their own data.
            code = [each for each in code if isinstance(each, types.CodeType)]
            code += [(id(module), module.training) for module in references.modules]
        tensors = [(each.ndim, each.dtype, each.requires_grad) for each in batch.tensors + batch.shared]
        out = [each.dtype for each in job.buffer.given]
        size = None if job.sizer.is_automatic else self._chunk_rows
        options = (type(self), str(batch.dim), size, job.verify, torch.is_grad_enabled())
        return hash((*code, *tensors, *batch.all_names(), *batch.columns, *out, options, settings))

    def _check(self) -> CheckResult:
        # If every trial fails, the first chunk will raise the function's own error, or be halved.
        result = CheckResult(split=list(self.batch.columns))
        try:
            result = choose_columns(self.trials, self._chunk_rows, self._with_columns) or result
        except (Refusal, OutputMismatch):
            if self.job.verify:
                raise
            result.lasts = True
        # Ranks that wait for each other must all check on the same calls.
        result.lasts |= self.trials.keep_step(self.small_chunk(result))
        return result

    def _with_columns(self, split: Sequence[str]) -> CheckResult | None:
        """None if no trial can be run with these columns split."""
        trials = self.trials
        trials.mode = TrialMode.LIGHT
        self.batch.split = split
        try:
            result = self._compare()
        except Unrepeatable:
            trials.stand_ins = {}
            if trials.restore_variables():
                return self._with_columns(split)
            if trials.callee.references.has_iterator:
                raise depends_on_split(
                    "the function gives another result each time, and draws from an iterator that trials have advanced",
                    "Pass what it draws as an input",
                ) from None
            log.warning("leakcb: the split was not checked, since the function's noise cannot be repeated")
            return CheckResult(split=split)
        finally:
            trials.stand_ins = {}
        return result and dataclasses.replace(result, split=split, mode=trials.mode)

    def _compare(self) -> CheckResult | None:
        """Try a plain sample, then samples of whole groups of rows, and last a real chunk's size alone."""
        self._mismatches = []
        size = self._sample_size()
        if result := self._try_across_sizes(size, 1):
            return result
        if not self._find_mode():
            return None
        for group_size in self._group_sizes():
            if result := self._try_across_sizes(size, group_size):
                return result
        if self._mismatches:
            raise OutputMismatch(self._mismatches[0])
        rows = list(range(self._chunk_rows))
        half = len(rows) // 2
        if not half:
            log.warning("leakcb: rows were not compared, since the function can be run on only one at a time")
        outcome = self.trials.attempt(self.at_one_size, RowSample(rows[:half], rows[half:]))
        if isinstance(outcome, OutputMismatch):
            raise outcome
        return outcome if isinstance(outcome, CheckResult) else None

    def _find_mode(self) -> bool:
        """Set the lightest mode in which the function runs on a real chunk. If there is none, that chunk will raise."""
        for mode in TrialMode:
            self.trials.mode = mode
            failure = self.trials.failure(range(self._chunk_rows))
            if failure is None or is_out_of_memory(failure):
                return failure is None
        self.trials.refuse_unsplit_argument(failure)
        return False

    def _try_across_sizes(self, size: int, group_size: int) -> CheckResult | None:
        if size < 2:
            return None
        chosen = samples(self.batch, size, group_size, self.ordinary_rows)
        if whole := self.batch.whole_columns():
            # The unsplit call would pair these entries with the sample's rows.
            order = [*chosen[0].rows, *range(len(chosen[0].rows), self.batch.rows)]
            self.trials.stand_ins = {path: columns.take(column, order) for path, column in whole.items()}
        outcome = self.trials.attempt(self.across_sizes, chosen)
        if isinstance(outcome, CheckResult):
            outcome.fewest_rows = len(chosen[0].first)
            return outcome
        if isinstance(outcome, OutputMismatch):
            self._mismatches.append(str(outcome))
        if is_out_of_memory(outcome) and size >= 4 * group_size:
            return self._try_across_sizes(size // 2, group_size)
        return None

    def _sample_size(self) -> int:
        """At most as many rows as a chunk has, so that trials add nothing to the peak. One if two do not fit."""
        sizer = copy.copy(self.job.sizer)
        if sizer.is_measuring:
            with sizer.measure(self._chunk_rows, self.job.callee.devices):
                self.trials.failure(range(self._chunk_rows))
            if sizer.max_bytes and 2 * sizer.row_bytes > sizer.max_bytes:
                return 1
        wanted = min(max(_FEWEST_ROWS, self.batch.rows // 16), _MOST_ROWS)
        return max(2, min(wanted, sizer.next_rows(self.batch.rows)))

    def _group_sizes(self) -> list[int]:
        """A function may take rows only in groups, as pairs or a clip's frames. A chunk then holds whole groups."""
        rows = self._chunk_rows
        sizes = [size for size in range(1, min(rows // 2, 1024) + 1) if rows % size == 0][:_MAX_GROUP_SIZES]
        if rows <= _DOUBLED_ROWS:
            sizes.append(rows)
        return [size for size in sizes if 2 * size <= self.batch.rows]
