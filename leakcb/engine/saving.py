"""Saves a checkpoint through the loop: over no other file, and with no rank left waiting for one that will not come."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from leakcb.cluster.channel import Attendance, Channel
from leakcb.cluster.collectives import NeedsEveryRank, NoCollectives
from leakcb.engine.loop import Loop
from leakcb.engine.run import Run
from leakcb.model import folders
from leakcb.support import signals

# What one rank finds at a checkpoint's place. The ranks add these up.
_FREE, _TAKEN, _UNKNOWN = 0, 1, 1 << 32


class Outcome(NamedTuple):
    """What came of a request for a checkpoint, in words for the user."""

    text: str
    saved: bool


def unsaved(reason: str) -> Outcome:
    return Outcome(f"{reason}, so no checkpoint was saved", saved=False)


def save(
    run: Run, loop: Loop, channel: Channel | None, present: Attendance, claims: contextlib.ExitStack, *, stopping: bool
) -> Outcome:
    """Close `claims` once the checkpoint is written, which a Trainer may do later."""
    if not loop.can_save():
        return unsaved(loop.cannot_save)
    if present == "incomplete":
        return unsaved("not all ranks reached the same step")
    if channel:
        channel.saving = True
    failed = False
    try:
        place = _free_place(run, loop, channel, claims)
        collectives = NoCollectives() if present == "watchers" else contextlib.nullcontext()
        with _ordinary_errors(), collectives:
            outcome = Outcome(loop.save(place, stopping=stopping), saved=True)
    except NeedsEveryRank:
        outcome = unsaved("saving needs every rank and some are not watching")
    except Exception as error:
        run.errors.caught("the action checkpoint", error)
        # The error's text stays out of the record, since it may quote the user's data.
        outcome = unsaved(f"saving failed with {type(error).__name__}")
        failed = True
    if channel:
        channel.end_save(failed=failed)
        # Often one rank does all the writing, and the others must not report a save that it has not finished.
        if stopping and outcome.saved and not loop.is_saving and not channel.all_saved():
            return unsaved("saving failed or did not end on another rank")
    return outcome


def _free_place(run: Run, loop: Loop, channel: Channel | None, claims: contextlib.ExitStack) -> str | None:
    """The first of the loop's places at which no rank sees anything. No rank writes before all have looked."""
    for attempt in itertools.count():
        place = loop.checkpoint_place(run.journal.log_dir, f"v{attempt}" if attempt else "")
        if place is None:
            return None
        found = _check_place(place, claims if run.rank == 0 else None)
        total = channel.total(f"place/{attempt}", found) if channel else found
        if total == _FREE:
            return place
        if total is None or total >= _UNKNOWN:
            break
    # Where nothing can be looked up, a name that nobody else will choose is as safe.
    version = os.urandom(4).hex()
    agreed = channel and channel.first(f"version/{loop.axis()}", version)
    return loop.checkpoint_place(run.journal.log_dir, agreed or version)


def _check_place(place: str, claims: contextlib.ExitStack | None) -> int:
    """With `claims`, a marker keeps other jobs from the place until the save is over."""
    with signals.suppress(OSError, ValueError):
        path = folders.locate(place)
        if claims is not None:
            marker = path.parent / f".{path.name}.leakcb"
            marker.parent.mkdir(parents=True, exist_ok=True)
            if not folders.create_empty(marker):
                return _TAKEN
            claims.callback(_remove, marker)
        exists = os.path.lexists(path) if isinstance(path, Path) else path.exists()
        return _TAKEN if exists else _FREE
    return _UNKNOWN


def _remove(marker: folders.AnyPath) -> None:
    with signals.suppress(OSError):
        marker.unlink(missing_ok=True)


@contextlib.contextmanager
def _ordinary_errors() -> Iterator[None]:
    """A sharded save fails with an error that is no `Exception`, and that would end the run."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, getattr(sys.modules.get("torch.distributed.checkpoint"), "CheckpointException", ())):
            rank, (cause, _) = min(error.failures.items())  # type: ignore[attr-defined]
            raise RuntimeError(f"{cause!r} on rank {rank}") from error
        raise
