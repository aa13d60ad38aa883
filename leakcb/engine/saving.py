"""Saves a checkpoint through the loop, in a way that leaves no rank waiting for one that will not come."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from leakcb.cluster.channel import Attendance, Channel
from leakcb.cluster.collectives import NeedsEveryRank, NoCollectives
from leakcb.engine.loop import Loop
from leakcb.engine.run import Run

_FAILED = "failed"


def save(run: Run, loop: Loop, channel: Channel | None, present: Attendance, *, stopping: bool) -> str:
    """Return the result, for the record."""
    speaker, result = run.errors.speaker, _FAILED
    if present == "incomplete":
        speaker.warn(result := "not all ranks reached the same step, so no checkpoint was saved")
        return result
    if channel:
        channel.saving = True
    with run.errors.contained("the action checkpoint"), _ordinary_errors():
        try:
            with NoCollectives() if present == "watchers" else contextlib.nullcontext():
                result = loop.save(run.journal.log_dir, stopping=stopping)
        except NeedsEveryRank:
            speaker.warn(result := "saving needs every rank and some are not watching, so no checkpoint was saved")
        else:
            if run.rank == 0:
                speaker.inform(result)
    if channel:
        channel.end_save(failed=result == _FAILED)
    return result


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
