"""One rank's run record and TensorBoard events, on a disk or in an object store."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from leakcb.model.folders import RemotePath
from leakcb.record import lines, writer

PendingWrite = tuple[list[lines.Entry], bytes]
"""Entries for the record, and encoded events."""


class LocalFiles:
    """Appends to files in a folder that no other attempt has."""

    def __init__(self, log_dir: Path, header: lines.Entry, first_events: bytes, *, joins_run: bool) -> None:
        self._log_dir = log_dir
        self._joins_run = joins_run
        self._header = header
        self._first_events = first_events
        # Without its data server, TensorBoard follows only a run's last file by name. That must stay the user's.
        self._events_name = _events_name("0" if joins_run else "")
        self._folder: Path | None = None
        self._made_log_dir = False

    def open(self) -> Path:
        """Claim the folder, once. A folder that someone deletes is not made again."""
        if self._folder is None:
            self._folder = self._claim()
        # The disk may have been full at first, or someone may have deleted a file since.
        _begin_if_empty(self._folder / lines.FILE_NAME, lines.encode([self._header]))
        if self._first_events:
            _begin_if_empty(self._events_path(self._folder), self._first_events)
        return self._folder

    def _events_path(self, folder: Path) -> Path:
        return (self._log_dir if self._joins_run else folder) / self._events_name

    def _claim(self) -> Path:
        self._made_log_dir = not self._log_dir.exists()
        self._log_dir.mkdir(parents=True, exist_ok=True)
        self._header["attempt"] = 1
        while True:
            folder = self._log_dir / _folder_name(self._header)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder
            self._header["attempt"] += 1

    def write(self, batches: Iterator[PendingWrite]) -> None:
        for entries, events in batches:
            folder = self.open()
            lines.add(folder / lines.FILE_NAME, entries)
            if events:
                writer.append(self._events_path(folder), events)

    def discard(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder)
            with contextlib.suppress(OSError):  # Another rank still has its folder there.
                if self._made_log_dir:
                    self._log_dir.rmdir()


class RemoteFiles:
    """An object store cannot append, so this keeps both files in memory and sends them whole.

    What a failed request did not deliver therefore goes with the next one.
    """

    def __init__(self, log_dir: RemotePath, header: lines.Entry, first_events: bytes) -> None:
        self._log_dir = log_dir
        self._header = header
        self._events_name = _events_name()
        self._folder: RemotePath | None = None
        self._entries = b""
        self._events = first_events
        self._entries_sent = True
        self._events_sent = not first_events

    def open(self) -> RemotePath:
        """Claim the folder, once. A store has no empty folders, so it is the record that claims it."""
        attempt = 0
        while self._folder is None:
            attempt += 1
            self._header["attempt"] = attempt
            folder = self._log_dir / _folder_name(self._header)
            if (folder / lines.FILE_NAME).create(lines.encode([self._header])):
                self._folder = folder
        return self._folder

    def write(self, batches: Iterator[PendingWrite]) -> None:
        for entries, events in batches:
            self._entries += lines.encode(entries)
            self._events += events
            self._entries_sent &= not entries
            self._events_sent &= not events
        if len(self._entries) > lines.MAX_BYTES:
            self._entries = lines.thinned(self._entries)
        folder = self.open()
        if not self._entries_sent:
            (folder / lines.FILE_NAME).write_bytes(lines.encode([self._header]) + self._entries)
            self._entries_sent = True
        if not self._events_sent:
            (folder / self._events_name).write_bytes(self._events)
            self._events_sent = True

    def discard(self) -> None:
        if self._folder is not None:
            for name in (lines.FILE_NAME, self._events_name):
                (self._folder / name).unlink(missing_ok=True)


def rank_files(
    log_dir: Path | RemotePath, header: lines.Entry, first_events: bytes = b"", *, joins_run: bool = False
) -> LocalFiles | RemoteFiles:
    """Nothing is written until `open` or `write` is called. `joins_run` puts the events in a local `log_dir` itself."""
    if isinstance(log_dir, Path):
        return LocalFiles(log_dir, header, first_events, joins_run=joins_run)
    return RemoteFiles(log_dir, header, first_events)


def _folder_name(header: lines.Entry) -> str:
    suffix = f"-attempt{header['attempt']}" if header["attempt"] > 1 else ""
    return f"rank{header['rank']}{suffix}"


def _begin_if_empty(path: Path, data: bytes) -> None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        writer.append(path, data)


def _events_name(prefix: str = "") -> str:
    return f"events.out.tfevents.{prefix}{int(time.time())}.leakcb.{os.getpid()}"
