"""Runs file work on a thread of its own, so that a full or stalled disk never holds up a step."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from leakcb.faults import Faults

PATIENCE_SECONDS = 10.0
_BACKLOG = 256


class Writer:
    """The thread lives only while there is work, and no file stays open, so a fork or a dropped monitor is safe."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._jobs: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._running = self._stalled = False
        self.cpu_seconds = 0.0

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if len(self._jobs) >= _BACKLOG:
                self._report_stall()
                return
            self._jobs.append(job)
            if self._running:
                return
            self._thread = threading.Thread(target=self._drain, name="leakcb-writer", daemon=True)
            self._running = True
            try:
                self._thread.start()
                return
            except RuntimeError:  # at interpreter exit, or out of memory for a stack
                self._thread = None
        self._drain()

    def wait(self) -> None:
        """Until all is written. A folder that has stalled is waited for only once."""
        if self._thread is not None:
            self._thread.join(0 if self._stalled else PATIENCE_SECONDS)
            self._stalled = self._thread.is_alive()
            if self._stalled:
                self._report_stall()

    def _report_stall(self) -> None:
        self._faults.report("files", "the log folder does not respond, so its files may be incomplete")

    def _drain(self) -> None:
        start = time.thread_time()
        while True:
            with self._lock:
                if not self._jobs:
                    self._running = False
                    self.cpu_seconds += time.thread_time() - start
                    return
                job = self._jobs.popleft()
            try:
                job()
            except Exception as error:
                self._faults.report("files", f"cannot write to the log folder ({error})")


def append(path: Path, data: bytes) -> int:
    """Add whole entries or nothing, so that a disk that fills and is cleared leaves a readable file."""
    with path.open("ab", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        try:
            if file.write(data) != len(data):
                raise OSError(f"no space left for {path}")
        except OSError:
            file.truncate(size)
            raise
        return size + len(data)


def replace(path: Path, data: bytes) -> None:
    """Write atomically."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
