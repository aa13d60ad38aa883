"""Carries out `checkpoint` and `abort`, at a step that can be resumed from and that all ranks have agreed on."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator

from leakcb.cluster import channel as distributed
from leakcb.cluster.collectives import NeedsEveryRank, NoCollectives
from leakcb.engine.stage import Stage
from leakcb.model.findings import LeakError, describe, prefix
from leakcb.policy.actions import Request
from leakcb.support import console

# Positions count steps within an epoch, so that ranks with uneven inputs line up again at the next one.
_EPOCH = 1 << 32


class CoordinatedStop:
    """Holds a stage's request to save or stop until its step has come."""

    def __init__(self, name: str, stage: Stage, channel: distributed.Channel | None) -> None:
        self._stage, self._fits, self._channel = stage, name == "fit", channel
        self._alone: distributed.StopRequest | None = None
        self._stopping = False
        self._offset = _EPOCH
        if channel:
            channel.position = self._check_in

    @property
    def pending(self) -> bool:
        return not self._stopping and bool(self._alone or (self._channel and self._channel.round))

    def epoch_end(self) -> None:
        self._offset = ((self._offset + self._stage.train_steps) // _EPOCH + 1) * _EPOCH - self._stage.train_steps

    def ask(self, asked: Request) -> None:
        request = distributed.StopRequest(**vars(asked))
        if not self._stopping and not (self._channel and self._channel.propose(request)):
            earlier = self._alone or request
            self._alone = dataclasses.replace(
                request, checkpoint=request.checkpoint or earlier.checkpoint, abort=request.abort or earlier.abort
            )

    def carry_out(self, phase: str, end: Callable[[str], None]) -> None:
        """If this is the step for it. `end` closes the stage with an outcome."""
        run, driver = self._stage.run, self._stage.driver
        request = None
        with run.faults.contained("stopping"):
            request, present = self._due(phase)
        if request is None:
            return
        step = self._stage.moment(phase).axis
        if request.checkpoint and driver.can_save():
            self._save(step, request.trigger, present)
        # The next collective of training would pair up with one of the save's, and hang or corrupt the job.
        stuck = bool(self._channel and self._channel.others_stuck)

        def finish() -> LeakError:
            run.journal.note("action", step, trigger=request.trigger, action="abort", result="")
            end("aborted")
            details = [describe(finding, ranks=run.ranks) for finding in request.findings]
            headline = f"the policy stopped the run at step {step:,}"
            if not request.abort:
                headline = f"the checkpoint at step {step:,} failed on this rank, and others are still waiting in it"
            return LeakError("\n".join([headline, *details]), request.findings)

        if request.abort or stuck:
            self._stopping = True
            driver.stop(finish)
        elif self._channel:
            self._channel.saving = False

    @property
    def _trains(self) -> bool:
        return self._fits or self._stage.train_steps > 0

    def _check_in(self) -> int:
        """Called from the channel's thread."""
        self._stage.due_step = 0
        return self._position()

    def _position(self) -> int:
        # Ranks take the same training steps, but not always as many validation batches.
        return self._offset + self._stage.train_steps if self._trains else self._stage.steps

    def _due(self, phase: str) -> tuple[distributed.StopRequest | None, distributed.Attendance]:
        """The request whose step has come, and which ranks are at that step."""
        stage, driver, channel = self._stage, self._stage.driver, self._channel
        round_ = channel and channel.round
        request = round_.request if round_ else self._alone
        if request is None or (round_ and self._trains and phase != "train"):
            return None, "incomplete"
        seconds = 0.0
        if channel and round_ and (target := channel.target(round_)):
            least = distributed.TIMEOUT_SECONDS if self._trains else distributed.BRIEF_SECONDS
            seconds = max(least, 3 * stage.curves.seconds_per_step)
            if self._position() < target:
                # A rank that has run out of inputs votes for the next epoch, which may be further off than the limit.
                if target // _EPOCH == self._position() // _EPOCH or time.monotonic() < round_.since + seconds:
                    return None, "incomplete"
                seconds = 0.0
        if request.checkpoint and driver.can_save() and not driver.is_resumable(phase):
            return None, "incomplete"
        if channel and round_:
            return request, channel.meet(everyone=driver.saves_together, seconds=seconds)
        self._alone = None
        alone = not channel and (stage.run.ranks == 1 or not driver.saves_together)
        return request, "everyone" if alone else "incomplete"

    def _save(self, step: int, trigger: str, present: distributed.Attendance) -> None:
        run, channel = self._stage.run, self._channel
        if present == "incomplete":
            result = "not all ranks reached the same step, so no checkpoint was saved"
            run.actions.tell(result)
        else:
            result = "failed"
            if channel:
                channel.saving = True
            with run.faults.contained("the action checkpoint"), _ordinary_errors():
                result = self._call_driver(present)
            if channel:
                channel.end_save(failed=result == "failed")
        run.journal.note("action", step, trigger=trigger, action="checkpoint", result=result)
        run.journal.flush()

    def _call_driver(self, present: distributed.Attendance) -> str:
        run = self._stage.run
        try:
            with NoCollectives() if present == "watchers" else contextlib.nullcontext():
                result = self._stage.driver.save(run.log_dir)
        except NeedsEveryRank:
            result = "saving needs every rank and some are not watching, so no checkpoint was saved"
            run.actions.tell(result)
        else:
            if run.rank == 0:
                console.inform(f"{prefix(run.rank, run.ranks)}: {result}")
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
