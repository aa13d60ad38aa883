"""One rank's folder: what goes into its run record and its TensorBoard events, and when."""

from __future__ import annotations

import dataclasses
import linecache
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from leakcb.model.findings import Finding, describe
from leakcb.model.folders import AnyPath, RemotePath
from leakcb.record import lines as record
from leakcb.record import tensorboard, writer
from leakcb.record.rank_files import Batch, rank_files
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.time_budget import Ration

_FLUSH_SECONDS = 2.0
# An object store is sent whole files, and charges for each request.
_UPLOAD_SECONDS = 30.0
_MAX_UNWRITTEN = 256
# Points lie this share of the run apart, so their number grows with the logarithm of its length.
_SPACING = 1 / 300
_CURVE_POINTS = 512
_CONTEXT_LINES = 3


class Journal:
    """Gathers entries on the loop's thread, and has them written on another."""

    def __init__(self, log_dir: AnyPath, run: str, rank: int, ranks: int, faults: InternalErrors) -> None:
        self.log_dir, self.rank, self.ranks = log_dir, rank, ranks
        self.writer = writer.Writer(faults)
        self.curve: list[record.Entry] = []
        """A thinned copy of the samples, for snapshots."""
        header = self._entry(
            "start", format=record.FORMAT, run=run, rank=rank, ranks=ranks, host=socket.gethostname(), pid=os.getpid()
        )
        self.recorded: dict[int, Finding] = {}
        """The last word on each finding, by its number."""
        self.is_remote = isinstance(log_dir, RemotePath)
        self._files = rank_files(log_dir, header, tensorboard.opening(time.time()))
        self._unwritten: deque[tuple[list[record.Entry], list[record.Entry]]] = deque(maxlen=_MAX_UNWRITTEN)
        self._entries: list[record.Entry] = []
        self._drawn: list[record.Entry] = []
        self._ration = Ration(0.0008, 0.04)
        self._charged = self._flushed_at = self._recorded_at = 0.0
        self._first_step: int | None = None
        self._drawn_step = -1
        self._next_epoch = 0

    def wants_sample(self, step: int, now: float) -> bool:
        return now - self._recorded_at >= _FLUSH_SECONDS or self._draws(step, now)

    def sample(self, step: int, phase: str, readings: Mapping[str, float], *, forced: bool = False) -> bool:
        """Record the readings; return whether they were also drawn, which happens less often."""
        now = time.perf_counter()
        draw = self._draws(step, now) or (forced and step > self._drawn_step)
        values = {gauge: round(value) for gauge, value in tensorboard.shown(readings).items()}
        values.update({gauge: round(value) for gauge, value in readings.items() if gauge.endswith("/free")})
        entry = self._entry("sample", step=step, phase=phase, values=values)
        self._entries.append(entry)
        self._recorded_at = now
        if draw:
            self._first_step = step if self._first_step is None else self._first_step
            self._drawn.append(entry)
            self._drawn_step = step
            self.curve = [*(self.curve if len(self.curve) < _CURVE_POINTS else self.curve[::2]), entry]
            # The writer's cost is known only afterwards; this is about what it will be.
            self._ration.charge(2e-4)
            self._charged += 2e-4
        if now - self._flushed_at >= (_UPLOAD_SECONDS if self.is_remote else _FLUSH_SECONDS):
            self.flush()
        return draw

    def epoch(self, step: int, count: int) -> None:
        if count >= self._next_epoch:  # a million short epochs need no million lines
            self._next_epoch = count + 1 + count // 200
            self.note("epoch", step, epoch=count)

    def stage(self, name: str, step: int) -> None:
        self._next_epoch = 0
        self.note("stage", step, name=name)

    def note(self, kind: str, step: int, **fields: Any) -> None:
        self._entries.append(self._entry(kind, step=step, **fields))

    def finding(self, number: int, finding: Finding, step: int, *, news: bool) -> None:
        """`news` is false for a finding whose figures have changed and whose status has not."""
        self.recorded[number] = finding
        context = []
        if where := finding.location:
            lines = range(max(1, where.line - _CONTEXT_LINES), where.line + _CONTEXT_LINES + 1)
            context = [[n, text.rstrip()[:200]] for n in lines if (text := linecache.getline(where.file, n))]
        self.note("finding", step, id=number, finding=dataclasses.asdict(finding), context=context)
        if news:
            self.text(describe(finding, ranks=self.ranks), step)

    def text(self, text: str, step: int) -> None:
        self._drawn.append(self._entry("text", step=step, text=text))

    def save(self, job: Callable[[AnyPath], object]) -> None:
        """Run `job` with this rank's folder, on the writer's thread."""
        self.writer.submit(lambda: job(self._files.open()))

    def flush(self, *, wait: bool = False) -> None:
        entries, drawn, self._entries, self._drawn = self._entries, self._drawn, [], []
        self._flushed_at = time.perf_counter()
        if (unpaid := self.writer.cpu_seconds - self._charged) > 0:
            self._ration.charge(unpaid)
            self._charged += unpaid
        if entries or drawn:
            self._unwritten.append((entries, drawn))
            self.writer.submit(lambda: self._files.write(self._batches()))
        if wait:
            self.writer.wait()

    def flush_in_step(self) -> None:
        """Flush and wait for a disk, but not for an object store, whose requests take longer than a step may."""
        self.flush(wait=not self.is_remote)

    def _draws(self, step: int, now: float) -> bool:
        gap = max(1.0, (step - (self._first_step or 0)) * _SPACING)
        return step >= self._drawn_step + gap and self._ration.balance(now) > 0

    def _batches(self) -> Iterator[Batch]:
        """All that is waiting, so that a slow store catches up in one request."""
        while self._unwritten:
            entries, drawn = self._unwritten.popleft()
            events = [
                tensorboard.text_event(entry["text"], entry["time"], entry["step"])
                if entry["type"] == "text"
                else tensorboard.scalar_event(tensorboard.shown(entry["values"]), entry["time"], entry["step"])
                for entry in drawn
            ]
            yield entries, tensorboard.encode(events)

    @staticmethod
    def _entry(kind: str, **fields: Any) -> record.Entry:
        return {"type": kind, "time": round(time.time(), 3), **fields}
