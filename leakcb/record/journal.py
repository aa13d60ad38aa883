"""One rank's folder: the entries of its run record, and its TensorBoard events."""

from __future__ import annotations

import dataclasses
import os
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from leakcb.model import folders
from leakcb.model.account import Gain
from leakcb.model.findings import Finding
from leakcb.model.gauges import Memory, Readings
from leakcb.model.secrets import without_credentials
from leakcb.record import lines, tensorboard, writer
from leakcb.record.rank_files import PendingWrite, rank_files
from leakcb.support.clock import Clock
from leakcb.support.internal_errors import InternalErrors

_FLUSH_SECONDS = 2.0
# An object store is sent whole files, and charges for each request.
_UPLOAD_SECONDS = 30.0
_MOST_UNWRITTEN = 256
_CURVE_POINTS = 512
# The number of epoch entries grows with the logarithm of the number of epochs beyond this.
_EVERY_EPOCH_UP_TO = 200


class Journal:
    """Gathers entries on the loop's thread, and has them written on another. With `writes` false it drops them.

    `joins_run` is for a `log_dir` that is a TensorBoard run already, to which the events are then added.
    """

    def __init__(
        self,
        log_dir: folders.AnyPath,
        run: str,
        rank: int,
        ranks: int,
        clock: Clock,
        errors: InternalErrors,
        *,
        writes: bool = True,
        joins_run: bool = False,
    ) -> None:
        self.log_dir = log_dir
        self.run = run
        self.rank = rank
        self.ranks = ranks
        self._clock = clock
        self._writes = writes
        self.is_remote = isinstance(log_dir, folders.RemotePath)
        self.step = 0
        """Where the last stage's curves ended."""
        self.drawn_steps: tuple[int, int] | None = None
        """The steps of the first point that was drawn, and of the latest."""
        self.curve: list[lines.Entry] = []
        """A thinned copy of the points, for snapshots."""
        self.recorded: dict[int, Finding] = {}
        """The latest state of each finding, by its number."""
        self.verdicts: set[str] = set()
        """What its stages have ended with that is no finding of this rank, such as `oom`."""
        self.explanation = ""
        """That of the latest out-of-memory error."""
        header = _entry(
            "start", format=lines.FORMAT, run=run, rank=rank, ranks=ranks, host=socket.gethostname(), pid=os.getpid()
        )
        opening = b""
        self._encode: Callable[[list[tensorboard.BoardItem]], bytes] = lambda _: b""
        # A library that pins another protobuf breaks TensorBoard, which must cost no more than the curves.
        with errors.contained("loading TensorBoard for the curves"):
            from leakcb.record import events

            opening = events.opening()
            self._encode = events.encode
        self._files = rank_files(log_dir, header, opening, joins_run=joins_run)
        self._writer = writer.Writer(errors)
        self._entries: list[lines.Entry] = []
        self._board = tensorboard.Board()
        self._unwritten: deque[tuple[list[lines.Entry], list[tensorboard.BoardItem]]] = deque(maxlen=_MOST_UNWRITTEN)
        self._flushed_at = clock.now()
        self._flush_seconds = _UPLOAD_SECONDS if self.is_remote else _FLUSH_SECONDS
        self._next_epoch = 0
        self._points = 0

    @property
    def seconds_per_point(self) -> float:
        """What the writer's thread has spent for each point so far."""
        return self._writer.cpu_seconds / max(_CURVE_POINTS, self._points)

    def begin_stage(self, name: str) -> None:
        self._next_epoch = 0
        self.note("stage", self.step, name=name)
        self.flush()

    def end_stage(self, step: int, outcome: str) -> None:
        self.step = step
        self.note("end", step, outcome=outcome)
        self.flush(wait=True)

    def discard(self) -> None:
        self._writer.submit(self._files.discard)
        self._writer.wait()

    def note(self, kind: str, step: int, **fields: Any) -> None:
        self._entries.append(_entry(kind, step=step, **fields))

    def sample(self, step: int, phase: str, readings: Readings, *, draw: bool) -> None:
        kept = (gauge for gauge in readings if gauge.drawn or gauge.quantity in (Memory.free, Memory.slack))
        self.note("sample", step, phase=phase, values={str(gauge): round(readings[gauge]) for gauge in kept})
        if draw:
            self._board.draw(tensorboard.scalars(readings), step)
            first_step = self.drawn_steps[0] if self.drawn_steps else step
            self.drawn_steps = (first_step, step)
            self._points += 1
            if len(self.curve) >= _CURVE_POINTS:
                self.curve = self.curve[::2]
            self.curve.append(self._entries[-1])
        if self._clock.now() - self._flushed_at >= self._flush_seconds:
            self.flush()

    def epoch(self, step: int, count: int) -> None:
        if count >= self._next_epoch:
            self._next_epoch = count + 1 + count // _EVERY_EPOCH_UP_TO
            self.note("epoch", step, epoch=count)

    def finding(self, number: int, finding: Finding, step: int, *, again: bool = False) -> None:
        """`again` writes it even if it has not changed, in case the file was deleted since."""
        if self.recorded.get(number) == finding and not again:
            return
        self.recorded[number] = finding
        where = finding.location
        context = [[where.line, where.source]] if where else []
        self.note("finding", step, id=number, finding=dataclasses.asdict(finding), context=context)
        if finding.holder:
            self._board.draw_holder(finding.holder)

    def gains(self, rows: Sequence[Gain], step: int) -> None:
        self.note("gains", step, rows=[dataclasses.asdict(row) for row in rows])
        sizes: Counter[str] = Counter()
        for row in rows:
            sizes[row.holder] += row.size
        self._board.note_sizes(dict(sizes), step)
        for finding in self.recorded.values():
            if finding.holder and finding.holder in sizes:
                self._board.draw_holder(finding.holder)

    def out_of_memory(self, fields: Mapping[str, object], message: str, step: int) -> None:
        self.verdicts.add("oom")
        self.explanation = message
        self.note("oom", step, **fields)
        self.text(message, step)

    def text(self, text: str, step: int) -> None:
        self._board.text(without_credentials(text), step)

    def draw_in(self, folder: str, draw: Callable[[], object]) -> None:
        """Call `draw`, which feeds another TensorBoard writer in `folder`, unless leakcb's own events are there."""
        if not folders.is_url(folder):
            if folders.absolute(folder) != self.log_dir:
                draw()
        elif folder.rstrip("/") != str(self.log_dir):
            self._writer.submit(draw)  # TensorBoard's writer blocks its caller when the store is slow.

    def save(self, job: Callable[[folders.AnyPath], object]) -> None:
        """Run `job` with this rank's folder, on the writer's thread."""
        self._writer.submit(lambda: job(self._files.open()))

    def flush(self, *, wait: bool = False) -> None:
        batch = (self._entries, self._board.events)
        self._entries = []
        self._board.events = []
        self._flushed_at = self._clock.now()
        if any(batch) and self._writes:
            self._unwritten.append(batch)
            self._writer.submit(lambda: self._files.write(self._batches()))
        if wait:
            self._writer.wait()

    def flush_in_step(self) -> None:
        """Flush and wait for a disk, but not for an object store, whose requests take longer than a step may."""
        self.flush(wait=not self.is_remote)

    def _batches(self) -> Iterator[PendingWrite]:
        """All that is waiting, so that a slow store catches up in one request."""
        while self._unwritten:
            entries, items = self._unwritten.popleft()
            yield entries, self._encode(items)


def _entry(kind: str, **fields: Any) -> lines.Entry:
    return {"type": kind, "time": round(time.time(), 3), **fields}
