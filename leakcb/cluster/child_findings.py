"""Carries findings from spawned or forked ranks to the process that started them, where the user will look."""

from __future__ import annotations

import dataclasses
import json
import multiprocessing.context
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from leakcb.model.findings import Finding, finding_from_dict, worst_first
from leakcb.record import writer


class Relay:
    """Passes findings through a temporary folder. A child with findings makes it, and the parent removes it."""

    def __init__(self, parent: tuple[int, Path | None] | None = None) -> None:
        self._pid, self._folder = parent or (os.getpid(), _unused_folder())
        self._received: dict[object, Finding] = {}
        if parent is None and self._folder:
            weakref.finalize(self, _remove, self._folder, self._pid)

    def __reduce__(self) -> tuple[Callable[..., Relay], tuple[object, ...]]:
        """Only the copy that goes to a spawned process reports back."""
        if multiprocessing.context.get_spawning_popen() is None:
            return Relay, ()
        parent = (self._pid, self._folder)
        return Relay, (parent,)

    def send(self, rank: int, findings: list[Finding]) -> None:
        if findings and self._folder and os.getpid() != self._pid:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            text = json.dumps([dataclasses.asdict(finding) for finding in findings])
            writer.replace(self._folder / f"{rank}-{os.getpid()}.json", text.encode())

    def merged(self, own: list[Finding]) -> list[Finding]:
        if self._folder and os.getpid() == self._pid and os.path.isdir(self._folder):
            for path in sorted(self._folder.glob("*.json"), key=os.path.getmtime):
                for each in map(finding_from_dict, json.loads(path.read_bytes())):
                    self._received[each.rank, each.memory, each.cause, each.holder] = each
                path.unlink()
        return worst_first([*own, *self._received.values()])


def _unused_folder() -> Path | None:
    try:
        return Path(tempfile.gettempdir(), f"leakcb-{os.urandom(16).hex()}")
    except OSError:  # There is no temporary folder that can be written to.
        return None


def _remove(folder: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)
