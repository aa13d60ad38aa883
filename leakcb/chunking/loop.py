"""The loop over chunks: sizes, progress, and what happens when one fails."""

from __future__ import annotations

import abc
import contextlib
import gc
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.verify import Verifier, verify_rows
from leakcb.chunking.checks.watching import Watcher
from leakcb.chunking.modules import without_autocast_cache
from leakcb.chunking.sizing import Sizer, log
from leakcb.chunking.trimming import Trimmer
from leakcb.support.oom_errors import is_out_of_memory

Advance = Callable[[int], object]


class Job(abc.ABC):
    """One way of working through a batch's rows."""

    #: Whether what a chunk frees will be needed all at once later, as in a recomputation.
    keeps_all = False

    def __init__(self, fn: Callable[..., Any], batch: Batch, sizer: Sizer, watcher: Watcher) -> None:
        self.fn, self.batch, self.sizer, self.watcher = fn, batch, sizer, watcher
        self.devices = devices_of(batch, watcher)
        #: Once the current chunk can no longer be run again, this says why.
        self.no_retry: str | None = None
        #: What `verify` still has to see of the first chunk's result.
        self.check_first: Callable[[Any], None] | None = None
        self.trimmer = Trimmer(self.devices)
        self._is_split = False

    def begin(self, start: int, stop: int) -> bool:
        """Prepare a chunk. False means that it needs no work, and so says nothing about memory."""
        return True

    @abc.abstractmethod
    def compute(self, start: int, stop: int) -> Any:
        """The part of a chunk's work whose memory grows with its rows."""

    @abc.abstractmethod
    def keep(self, start: int, stop: int, result: Any) -> None:
        """Store what `compute` returned."""

    def watched(self, call: Callable[[], Any], chunk: Sequence[Tensor], rows: int) -> Any:
        """Return `call()`, which runs the function on `chunk`, and warn if the split changes its result."""
        if rows == self.batch.rows or not chunk:
            return call()
        if not self._is_split:
            self._is_split = True
            self.batch.warn_of_unsplit_rows()
        return self.watcher.call_rows(call, chunk, self.batch.dim)

    def describe(self, start: int, stop: int) -> tuple[str, str]:
        """Which rows these are, and which were done before them."""
        return f"rows [{start}, {stop})", f"rows [0, {start}) of {self.batch.rows} were done"


def devices_of(batch: Batch, watcher: Watcher) -> set[torch.device]:
    devices = {tensor.device for tensor in (*batch.tensors, *batch.shared, *watcher.parameters())}
    # A tensor names the device with its index. Otherwise "cuda" and "cuda:0" would count as two.
    return devices if batch.device is None else {*devices, torch.empty(0, device=batch.device).device}


def run(job: Job, progress: bool, verify: bool = False) -> None:
    with without_autocast_cache(), job.watcher.hooked():
        if verify:
            verify_job(job)
        with progress_bar(job.batch.rows, progress) as advance:
            run_rows(job, advance)


def run_rows(job: Job, advance: Advance) -> None:
    """Work through every row. An empty batch is one empty chunk, so that the outputs get their shapes."""
    total, start = job.batch.rows, 0
    while True:
        stop = start + job.sizer.next_rows(total - start)
        if _attempt(job, start, stop):
            advance(stop - start)
            if stop == total:
                return
            start = stop
            job.trimmer.between_chunks()
        else:
            _back_off(job, start, stop - start)


def verify_job(job: Job) -> None:
    while job.batch.rows > 1:
        rows = job.sizer.next_rows(job.batch.rows)
        try:
            verifier = Verifier(job.fn, job.batch, job.watcher, job.devices)
            job.check_first = verify_rows(verifier, job.batch, job.sizer, job.devices)
            return
        except Exception as error:
            if not is_out_of_memory(error):
                _explain(job, error, "leakcb: raised while verifying a sample, before anything was written")
                raise
            traceback.clear_frames(error.__traceback__)
            if rows <= 2:
                raise torch.cuda.OutOfMemoryError("out of memory on the fewest rows that verify can compare") from error
        _back_off(job, 0, rows)


def _back_off(job: Job, start: int, rows: int) -> None:
    # This cannot be done in the handler, since the failed attempt's tensors live as long as its error.
    free_leftovers(job.devices)
    log.warning(
        "leakcb: out of memory on a chunk of %d rows; going on from row %d with chunk_size=%d",
        *(rows, start, job.sizer.shrink(rows)),
    )


def _attempt(job: Job, start: int, stop: int) -> bool:
    """Run one chunk. False means that memory ran out and that a smaller one is worth trying."""
    writes = job.batch.write_counts()
    job.no_retry = None
    try:
        _run_chunk(job, start, stop)
    except BaseException as error:
        rows, done = job.describe(start, stop)
        if not is_out_of_memory(error):
            _explain(job, error, f"leakcb: raised in the chunk of {rows}; {done}")
            raise
        traceback.clear_frames(error.__traceback__)
        # Without gradients, DDP's only collective is the first forward's broadcast of buffers.
        wrappers = job.watcher.running_wrappers()
        if any(torch.is_grad_enabled() or (start == 0 and list(wrapper.buffers())) for wrapper in wrappers):
            job.no_retry = job.no_retry or "the other DDP ranks would not repeat it; pass a smaller chunk_size, or none"
        if not job.no_retry and writes != job.batch.write_counts():
            job.no_retry = "the function has already changed its input in place; make it return a new tensor"
        if job.no_retry:
            problem = f"on {rows}, which cannot be tried again: {job.no_retry}"
        elif stop - start > 1:
            return False
        else:
            problem = "even on one row, so splitting cannot help; free other memory, or split along another dim"
        raise torch.cuda.OutOfMemoryError(f"out of memory {problem} ({done})") from error
    return True


def _run_chunk(job: Job, start: int, stop: int) -> None:
    if not job.begin(start, stop):
        return
    # The last chunk sizes no other, but it too must keep to `max_memory`.
    if stop == job.batch.rows and not job.sizer.max_bytes:
        result = job.compute(start, stop)
    else:
        with job.sizer.measure(stop - start, job.devices, keeps_all=job.keeps_all):
            result = job.compute(start, stop)
    if job.check_first:
        check, job.check_first = job.check_first, None
        with torch.no_grad():
            check(result)
    job.keep(start, stop, result)


def _explain(job: Job, error: BaseException, note: str) -> None:
    add_note(error, note)
    if isinstance(error, AttributeError | TypeError) and (advice := job.batch.advice_on_fields()):
        add_note(error, advice)


def add_note(error: BaseException, note: str) -> None:
    error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined]
    if sys.version_info < (3, 11):  # Older tracebacks do not show notes.
        log.warning(note)


def free_leftovers(devices: set[torch.device]) -> None:
    gc.collect()
    # cuBLAS and cuDNN allocate outside torch's cache, and fail while that is full.
    for device in devices:
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.empty_cache()


@contextlib.contextmanager
def progress_bar(total: int | None, wanted: bool, unit: str = "row") -> Iterator[Advance]:
    if wanted:
        try:
            from tqdm.auto import tqdm  # type: ignore[import-untyped]
        except ImportError:
            log.warning("leakcb: no progress bar, since tqdm is missing; pip install tqdm")
        else:
            with tqdm(total=total, unit=unit, unit_scale=(total or 0) >= 10_000) as bar:
                yield bar.update
            return
    yield lambda rows: None
