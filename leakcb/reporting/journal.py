"""One rank's folder: what goes into its run record and its TensorBoard events, and when."""

from __future__ import annotations

import dataclasses
import itertools
import linecache
import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from leakcb.faults import Faults
from leakcb.findings import Finding, describe
from leakcb.ration import Ration
from leakcb.reporting import record, tensorboard, writer

_FLUSH_SECONDS = 2.0
# Points lie this share of the run apart, so their number grows with the logarithm of its length.
_SPACING = 1 / 300
_CURVE_POINTS = 512
_CONTEXT_LINES = 3


class Journal:
    def __init__(self, log_dir: Path, run: str, rank: int, ranks: int, faults: Faults) -> None:
        self.log_dir, self.rank, self.ranks = log_dir, rank, ranks
        self.writer = writer.Writer(faults)
        self.curve: list[record.Entry] = []
        """A thinned copy of the samples, for snapshots."""
        self._header = self._entry(
            "start", format=record.FORMAT, run=run, rank=rank, ranks=ranks, host=socket.gethostname(), pid=os.getpid()
        )
        self.recorded: dict[int, Finding] = {}
        """The last word on each finding, by its number."""
        self._folder: Path | None = None
        self._headed = False
        self._events_name = f"events.out.tfevents.{int(time.time())}.leakcb.{os.getpid()}"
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
        if now - self._flushed_at >= _FLUSH_SECONDS:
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

    def save(self, job: Callable[[Path], object]) -> None:
        """Run `job` with this rank's folder, on the writer's thread."""
        self.writer.submit(lambda: job(self._open()))

    def flush(self, *, wait: bool = False) -> None:
        entries, drawn, self._entries, self._drawn = self._entries, self._drawn, [], []
        self._flushed_at = time.perf_counter()
        if (unpaid := self.writer.cpu_seconds - self._charged) > 0:
            self._ration.charge(unpaid)
            self._charged += unpaid
        if entries or drawn:
            self.save(lambda folder: self._write(folder, entries, drawn))
        if wait:
            self.writer.wait()

    @property
    def folder(self) -> Path:
        return self._folder or self.log_dir / f"rank{self.rank}"

    def _draws(self, step: int, now: float) -> bool:
        gap = max(1.0, (step - (self._first_step or 0)) * _SPACING)
        return step >= self._drawn_step + gap and self._ration.balance(now) > 0

    def _write(self, folder: Path, entries: list[record.Entry], drawn: list[record.Entry]) -> None:
        record.add(folder / record.FILE_NAME, entries)
        events = [
            tensorboard.text_event(entry["text"], entry["time"], entry["step"])
            if entry["type"] == "text"
            else tensorboard.scalar_event(tensorboard.shown(entry["values"]), entry["time"], entry["step"])
            for entry in drawn
        ]
        if events:
            writer.append(folder / self._events_name, tensorboard.encode(events))

    def _open(self) -> Path:
        """Claim a folder that no other attempt has. A folder that someone deletes is not made again."""
        if self._folder is None:
            self.log_dir.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                folder = self.log_dir / (f"rank{self.rank}" + f"-attempt{attempt}" * (attempt > 1))
                try:
                    folder.mkdir()
                    break
                except FileExistsError:
                    continue
            self._folder, self._header["attempt"] = folder, attempt
        if not self._headed:  # the disk may have been full at first
            record.add(self._folder / record.FILE_NAME, [self._header])
            self._headed = True
            writer.append(self._folder / self._events_name, tensorboard.opening(time.time()))
        return self._folder

    @staticmethod
    def _entry(kind: str, **fields: Any) -> record.Entry:
        return {"type": kind, "time": round(time.time(), 3), **fields}
