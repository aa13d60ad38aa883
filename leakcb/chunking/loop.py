"""The loop over chunks: sizes, progress, and what happens when one fails."""

from __future__ import annotations

import abc
import contextlib
import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from leakcb.chunking.batch import Batch
from leakcb.chunking.modules import ddp_among, without_autocast_cache
from leakcb.chunking.sizing import Sizer, log
from leakcb.chunking.trimming import Trimmer
from leakcb.support.oom_errors import is_out_of_memory


class Job(abc.ABC):
    """One way of working through a batch."""

    #: Whether what a chunk frees will be needed all at once later, as in a recomputation.
    keeps_all = False

    def __init__(self, fn: Callable[..., Any], batch: Batch, sizer: Sizer, modules: list[nn.Module]) -> None:
        self.fn, self.batch, self.sizer = fn, batch, sizer
        self.wrappers = ddp_among(modules)
        parameters = [parameter for module in modules for parameter in module.parameters(recurse=False)]
        self.devices = {tensor.device for tensor in (*batch.tensors, *batch.shared, *parameters)}
        if batch.device is not None:
            self.devices.add(batch.device)
        #: Once the current chunk can no longer be run again, this says why.
        self.no_retry: str | None = None
        self.trimmer = Trimmer(self.devices)

    def begin(self, start: int, stop: int) -> bool:
        """Prepare a chunk. False means that it needs no work, and so says nothing about memory."""
        return True

    @abc.abstractmethod
    def compute(self, start: int, stop: int) -> Any:
        """The part of a chunk's work whose memory grows with its rows."""

    @abc.abstractmethod
    def keep(self, start: int, stop: int, result: Any) -> None:
        """Store what `compute` returned."""


def run(job: Job, progress: bool) -> None:
    """Work through every row. An empty batch is one empty chunk, so that the outputs get their shapes."""
    total, start = job.batch.rows, 0
    with without_autocast_cache(), _progress_bar(total, progress) as advance:
        while True:
            stop = start + job.sizer.next_rows(total - start)
            if _attempt(job, start, stop):
                advance(stop - start)
                if stop == total:
                    return
                start = stop
                job.trimmer.between_chunks()
            else:
                # This cannot be done in the handler, since the failed attempt's tensors live as long as its error.
                _free_leftovers(job.devices)
                log.warning(
                    "leakcb: out of memory on a chunk of %d rows; going on from row %d with chunk_size=%d",
                    *(stop - start, start, job.sizer.shrink(stop - start)),
                )


def _attempt(job: Job, start: int, stop: int) -> bool:
    """Run one chunk. False means that memory ran out and that a smaller one is worth trying."""
    writes = job.batch.write_counts()
    job.no_retry = None
    # Without gradients, DDP's only collective is the first forward's broadcast of buffers.
    if any(torch.is_grad_enabled() or (start == 0 and list(wrapper.buffers())) for wrapper in job.wrappers):
        job.no_retry = "the other DDP ranks would not repeat it; pass a smaller chunk_size, or none"
    try:
        _run_chunk(job, start, stop)
    except BaseException as error:
        done = f"rows [0, {start}) of {job.batch.rows} were done"
        if not is_out_of_memory(error):
            add_note(error, f"leakcb: raised in the chunk of rows [{start}, {stop}); {done}")
            raise
        traceback.clear_frames(error.__traceback__)
        if not job.no_retry and writes != job.batch.write_counts():
            job.no_retry = "the function has already changed its input in place; make it return a new tensor"
        if job.no_retry:
            problem = f"on rows [{start}, {stop}), which cannot be tried again: {job.no_retry}"
        elif stop - start > 1:
            return False
        else:
            problem = "even on one row, so splitting cannot help; free other memory, or split along another dim"
        raise torch.cuda.OutOfMemoryError(f"out of memory {problem} ({done})") from error
    return True


def _run_chunk(job: Job, start: int, stop: int) -> None:
    if not job.begin(start, stop):
        return
    if stop == job.batch.rows:
        result = job.compute(start, stop)
    else:
        with job.sizer.measure(stop - start, job.devices, keeps_all=job.keeps_all):
            result = job.compute(start, stop)
    job.keep(start, stop, result)


def add_note(error: BaseException, note: str) -> None:
    error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined]
    if sys.version_info < (3, 11):  # Older tracebacks do not show notes.
        log.warning(note)


def _free_leftovers(devices: set[torch.device]) -> None:
    gc.collect()
    # cuBLAS and cuDNN allocate outside torch's cache, and fail while that is full.
    for device in devices:
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.empty_cache()


@contextlib.contextmanager
def _progress_bar(total: int, wanted: bool) -> Iterator[Callable[[int], object]]:
    if wanted:
        try:
            from tqdm.auto import tqdm  # type: ignore[import-untyped]
        except ImportError:
            log.warning("leakcb: no progress bar, since tqdm is missing; pip install tqdm")
        else:
            with tqdm(total=total, unit="row", unit_scale=total >= 10_000) as bar:
                yield bar.update
            return
    yield lambda rows: None
