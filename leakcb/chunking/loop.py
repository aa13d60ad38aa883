"""The one loop over chunks and tiles: progress, and what happens when one fails."""

from __future__ import annotations

import abc
import contextlib
import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

from leakcb.chunking.batch import Batch
from leakcb.chunking.callee import Callee
from leakcb.chunking.checks.refusal import Refusal
from leakcb.chunking.modules import without_autocast_cache
from leakcb.chunking.sizing import Sizer, log
from leakcb.chunking.trimming import Trimmer
from leakcb.support.oom_errors import is_out_of_memory

Advance = Callable[[int], object]
Piece = TypeVar("Piece")


class Job(abc.ABC, Generic[Piece]):
    """One way of working through a batch, a piece at a time."""

    #: What is said when the smallest piece does not fit.
    too_large: str

    def __init__(self, callee: Callee, batch: Batch, sizer: Sizer) -> None:
        self.callee, self.batch, self.sizer = callee, batch, sizer
        self.trimmer = Trimmer(callee.devices)
        #: Once the current piece can no longer be run again, this says why.
        self.no_retry: str | None = None

    @abc.abstractmethod
    def next_piece(self) -> Piece | None:
        """The piece to do now. It stays the same until it is finished or has to shrink."""

    @abc.abstractmethod
    def prepare(self, piece: Piece) -> Piece:
        """Check the split, before the first piece that is not all. Return the piece to do in this one's place."""

    @abc.abstractmethod
    def work(self, piece: Piece) -> int:
        """Finish a piece, and return how much of the work it was."""

    @abc.abstractmethod
    def shrink(self, piece: Piece) -> str | None:
        """Make the pieces smaller than this one, and say how. None if that cannot be done."""

    @abc.abstractmethod
    def describe(self, piece: Piece) -> tuple[str, str]:
        """Which piece this is, and what was done before it."""


class RowJob(Job[range]):
    """Works through the rows. An empty batch is one empty chunk, so that the outputs get their shapes."""

    too_large = "even on one row, so splitting cannot help; free other memory, or split along another dim"
    #: Whether what a chunk frees will be needed all at once later, as in a recomputation.
    keeps_all = False

    def __init__(self, callee: Callee, batch: Batch, sizer: Sizer) -> None:
        super().__init__(callee, batch, sizer)
        #: The first row that is still to do, or None when all are done.
        self.start: int | None = 0
        self.is_checked = False

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if the split would change the result."""

    def begin(self, rows: range) -> bool:
        """Prepare a chunk. False means that it needs no work, and so says nothing about memory."""
        return True

    @abc.abstractmethod
    def compute(self, rows: range) -> Any:
        """The part of a chunk's work whose memory grows with its rows."""

    @abc.abstractmethod
    def keep(self, rows: range, result: Any) -> None:
        """Store what `compute` returned."""

    def next_piece(self) -> range | None:
        if self.start is None:
            return None
        return range(self.start, self.start + self.sizer.next_rows(self.batch.rows - self.start))

    def prepare(self, piece: range) -> range:
        # One chunk is the unsplit call. It may still have to be split, if it does not fit.
        if self.is_checked or len(piece) == self.batch.rows:
            return piece
        self.check()
        self.is_checked = True
        return self.next_piece() or piece

    def work(self, piece: range) -> int:
        is_last = piece.stop == self.batch.rows
        if self.begin(piece):
            self._note_collectives(piece)
            # The last chunk sizes no other, but it too must keep to `max_memory`.
            if not self.sizer.is_measuring or (is_last and not self.sizer.max_bytes):
                result = self.compute(piece)
            else:
                with self.sizer.measure(len(piece), self.callee.devices, keeps_all=self.keeps_all):
                    result = self.compute(piece)
            self.keep(piece, result)
        self.start = None if is_last else piece.stop
        return len(piece)

    def shrink(self, piece: range) -> str | None:
        if len(piece) < 2:
            return None
        size = self.sizer.shrink(len(piece))
        # The trials may not have fitted either.
        self.is_checked &= piece.start > 0
        return f"a chunk of {len(piece)} rows; going on from row {piece.start} with chunk_size={size}"

    def describe(self, piece: range) -> tuple[str, str]:
        done = f"rows [0, {piece.start}) of {self.batch.rows} were done"
        return f"the chunk of rows [{piece.start}, {piece.stop})", done

    def _note_collectives(self, rows: range) -> None:
        # Without gradients, DDP's only collective is the first forward's broadcast of buffers.
        for wrapper in self.callee.wrappers:
            if torch.is_grad_enabled() or (rows.start == 0 and list(wrapper.buffers())):
                self.no_retry = "the other DDP ranks would not repeat it; pass a smaller chunk_size, or none"


def run(job: Job[Any], total: int, progress: bool, unit: str = "row") -> None:
    with without_autocast_cache():
        if not progress:
            return work_through(job)
        with progress_bar(total, progress, unit) as advance:
            return work_through(job, advance)


def work_through(job: Job[Any], advance: Advance | None = None) -> None:
    piece = job.next_piece()
    while piece is not None:
        job.no_retry = None
        writes = None
        try:
            piece = job.prepare(piece)
            writes = job.batch.write_counts()
            amount = job.work(piece)
        except BaseException as error:
            if writes is not None and writes != job.batch.write_counts() and not job.no_retry:
                job.no_retry = "the function has already changed its input in place; make it return a new tensor"
            change = _back_off(job, piece, error)
        else:
            if advance:
                advance(amount)
            if (piece := job.next_piece()) is not None:
                job.trimmer.between_chunks()
            continue
        # This cannot be done in the handler, since the failed attempt's tensors live as long as its error.
        free_leftovers(job.callee.devices)
        log.warning("leakcb: out of memory on %s", change)
        piece = job.next_piece()


def _back_off(job: Job[Any], piece: Any, error: BaseException) -> str:
    """Make the pieces smaller if that can mend `error`, and say how. Otherwise raise."""
    where, done = job.describe(piece)
    try:
        if not is_out_of_memory(error):
            if not isinstance(error, Refusal) or job.no_retry:
                add_note(error, f"leakcb: raised in {where}; {done}")
            if isinstance(error, AttributeError | TypeError) and (advice := job.batch.advice_on_fields()):
                add_note(error, advice)
            raise error
        traceback.clear_frames(error.__traceback__)
        if job.no_retry:
            problem = f"on {where}, which cannot be tried again: {job.no_retry}"
        elif change := job.shrink(piece):
            return change
        else:
            problem = job.too_large
        raise torch.cuda.OutOfMemoryError(f"out of memory {problem} ({done})") from error
    finally:
        del error  # The traceback holds this frame, and a cycle would keep the chunk's tensors alive.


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
