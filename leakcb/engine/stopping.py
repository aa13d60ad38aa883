"""Carries out the policy's `checkpoint` and `abort` at the step that the ranks have agreed on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from leakcb.cluster.channel import Channel
from leakcb.engine import saving
from leakcb.engine.coordinated_stop import CoordinatedStop
from leakcb.engine.loop import Loop
from leakcb.engine.progress import Progress
from leakcb.engine.run import Run
from leakcb.model.findings import describe
from leakcb.policy.runner import StopRequest
from leakcb.policy.schema import Policy
from leakcb.support import main_thread


class Stopping:
    """A request is carried out in two halves, `begin` and `finish`, since a Trainer may write its checkpoint later."""

    def __init__(self, run: Run, loop: Loop, progress: Progress, channel: Channel | None) -> None:
        self._run = run
        self._loop = loop
        self._progress = progress
        self._channel = channel
        self.stop = CoordinatedStop(progress, channel, run.ranks, fits=loop.name == "fit")
        self._outcome: saving.Outcome | None = None
        self._claims = contextlib.ExitStack()

    def begin(self, seconds_per_step: float) -> bool:
        """Save, if the pending request's step has come. Return whether the request can be finished now."""
        present = None
        with self._run.errors.contained("stopping"):
            present = self.stop.arrive(self._loop, seconds_per_step)
        request = self.stop.request
        if request is None:
            return False
        if request.checkpoint:
            self._outcome = saving.save(
                self._run, self._loop, self._channel, present or "incomplete", self._claims, stopping=request.abort
            )
        return not self._loop.is_saving

    def finish(self, request: StopRequest, failure: str) -> str | None:
        """Return the message with which the run must stop, or None if it goes on."""
        run = self._run
        step = self._progress.at.axis
        outcome = self.tell_of_checkpoint(failure) or saving.unsaved(request.why_unsaved)
        with acting_on([request.trigger], run.policy):
            run.actions.resume()
        # The next collective of training would pair up with one of the save's, and hang or corrupt the job.
        others_are_stuck = self._channel is not None and self._channel.others_stuck
        if not request.abort and not others_are_stuck:
            self.stop.go_on()
            return None
        if not request.checkpoint:
            run.errors.speaker.warn(outcome.text)
        result = "" if outcome.saved else outcome.text
        run.journal.note("action", step, trigger=request.trigger, action="abort", result=result)
        headline = f"the policy stopped the run at step {step:,}"
        if not request.abort:
            headline = f"the checkpoint at step {step:,} failed on this rank, and others are still waiting in it"
        details = [describe(finding, ranks=run.ranks) for finding in request.findings]
        return "\n".join([f"{headline}; {outcome.text}", *details])

    def tell_of_checkpoint(self, failure: str) -> saving.Outcome | None:
        """Write what came of the checkpoint to the console and the record, once. None if there was none to make."""
        self._claims.close()
        run = self._run
        request = self.stop.request
        if self._outcome is None or request is None:
            return None
        outcome = saving.unsaved(failure) if failure else self._outcome
        self._outcome = None
        if not outcome.saved:
            run.errors.speaker.warn(outcome.text)
        elif run.rank == 0:
            run.errors.speaker.inform(outcome.text)
        step = self._progress.mark(self._loop).axis
        run.journal.note("action", step, trigger=request.trigger, action="checkpoint", result=outcome.text)
        run.journal.flush()
        return outcome


def acting_on(triggers: Iterable[str], policy: Policy) -> contextlib.AbstractContextManager[None]:
    """A snapshot inspects. Other actions leave the main thread running, since the user's may wait for it."""
    inspects = any(policy.lists(trigger, "snapshot") for trigger in triggers)
    return main_thread.held() if inspects else contextlib.nullcontext()
