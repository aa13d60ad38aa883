"""Answers `leakcb census`. A request is an empty file in the rank's folder, and the answer an entry of its record."""

from __future__ import annotations

import time
from dataclasses import asdict

from leakcb.engine.loop import Loop
from leakcb.engine.progress import Progress
from leakcb.heap.census import take_census
from leakcb.model.folders import AnyPath
from leakcb.record import lines
from leakcb.record.journal import Journal
from leakcb.support import main_thread

# An object store charges for each request.
_POLL_SECONDS, _REMOTE_POLL_SECONDS = 1.0, 30.0
# After a step this slow the folder's answer is awaited for a moment, so that the request need not wait for another.
_SLOW_STEP_SECONDS, _AWAIT_SECONDS = 3.0, 0.005
# However often it is asked, a job works for this many times as long as its last census took before it takes another.
_REST_FACTOR = 10
_MOST_ROWS = 200


class CensusRequests:
    """The folder is looked at on the writer's thread, so a stalled disk holds up no step. The file is never read."""

    def __init__(self, journal: Journal, loop: Loop, progress: Progress) -> None:
        self._journal = journal
        self._loop = loop
        self._progress = progress
        self._check = _FolderCheck(progress)
        self._period = _REMOTE_POLL_SECONDS if journal.is_remote else _POLL_SECONDS
        self._next_poll = time.monotonic() + self._period

    def attend(self, step: int) -> None:
        now = time.monotonic()
        if now >= self._next_poll and not self._check.pending:
            self._poll(now)
        if self._check.asked:
            self._check.asked = False
            self._answer(step)
            self._next_poll = max(self._next_poll, now + _REST_FACTOR * (time.monotonic() - now))

    def _poll(self, now: float) -> None:
        was_slow = now >= self._next_poll + _SLOW_STEP_SECONDS and not self._journal.is_remote
        self._next_poll = now + self._period
        self._check.pending = True
        self._journal.save(self._check)
        while was_slow and self._check.pending and time.monotonic() < now + _AWAIT_SECONDS:
            time.sleep(_AWAIT_SECONDS / 10)

    def _answer(self, step: int) -> None:
        if self._loop.unit == "request":  # The latest requests may only have been counted.
            step += self._progress.steps - self._progress.at.step
        with main_thread.held():
            census = take_census(self._loop.seeds())
        notes = list(census.notes)
        if len(census.rows) > _MOST_ROWS:
            notes.append(f"Only the {_MOST_ROWS} largest holders are counted.")
        self._journal.note("census", step, holders=[asdict(row) for row in census.rows[:_MOST_ROWS]], notes=notes)
        self._journal.flush()


class _FolderCheck:
    """Looks for a request. It may wait on a stalled disk for ever, so it must not refer to the user's objects."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.pending = self.asked = False

    def __call__(self, folder: AnyPath) -> None:
        try:
            request = folder / lines.CENSUS_REQUEST
            if request.is_file():
                request.unlink(missing_ok=True)
                self.asked = True
                self._progress.wake()
        finally:
            self.pending = False
