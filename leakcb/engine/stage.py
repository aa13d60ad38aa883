"""One fit, test or plain loop, from its start to its end: observe, report, act, and stop if the policy says so."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leakcb.cluster.channel import Channel
from leakcb.cluster.process_group import is_connected
from leakcb.engine import excepthook, saving, sweep
from leakcb.engine.census_requests import CensusRequests
from leakcb.engine.coordinated_stop import CoordinatedStop
from leakcb.engine.loop import Loop
from leakcb.engine.observer import Observer
from leakcb.engine.progress import Progress
from leakcb.engine.reporter import Reporter
from leakcb.engine.run import Run
from leakcb.model.findings import LeakError, describe
from leakcb.model.position import Position
from leakcb.policy.actions.base import Alarm
from leakcb.support import frames, main_thread, servers, user_code
from leakcb.support.time_budget import NEVER

# After a failure of its own the stage rests for a second, and after this many for good.
_MOST_FAILURES, _REST_SECONDS = 3, 1.0
_LARGEST_HOLDERS = 12


@dataclass
class StageStatus:
    """A view of a stage that any thread may read and keep, since it refers to nothing of the user's."""

    place: Mapping[str, Any]
    progress: Progress
    stop: CoordinatedStop
    is_stream: bool = False
    """Whether the steps go on until the process is told to end, as a service's do."""
    ended: bool = False

    def as_dict(self) -> dict[str, Any]:
        aborted = bool(self.stop.request and self.stop.request.abort)
        saving = self.stop.pending or self.stop.request is not None
        doing = {"saving": saving, "aborted": aborted, "serving": self.is_stream and not self.ended}
        return {**self.place, "step": self.progress.at.axis, **doing}


class Stage:
    """`alone` is for a stage that the other ranks may not be opening."""

    def __init__(self, run: Run, loop: Loop, *, alone: bool = False) -> None:
        self._run, self.loop, self.ended = run, loop, False
        self._failures, self._has_findings = 0, False
        self._run_is_counted = False
        self._outcome: saving.Outcome | None = None
        self._claims = contextlib.ExitStack()
        self._leaks_at_end: list[int] = []
        together = run.ranks > 1 and not alone and is_connected()
        self._channel = channel = Channel(loop.name, run.rank, run.ranks) if together else None
        try:
            run.errors.speaker.join(run.rank, run.ranks, channel.may_print if channel else None)
            run.open_journal(loop, channel)
            self.progress = Progress(run.clock, run.journal.step)
            self._observer = Observer(run, loop, self.progress)
            self._reporter = Reporter(run, loop, self.progress, self._observer.curves)
            self._stop = CoordinatedStop(self.progress, channel, run.ranks, fits=loop.name == "fit")
            self._census = CensusRequests(run.journal, loop, self.progress)
            place = {"log_dir": str(run.journal.log_dir), "rank": run.rank, "ranks": run.ranks}
            self.status = StageStatus(place, self.progress, self._stop, is_stream=loop.unit != "step")
            run.journal.begin_stage(loop.name)
        except BaseException:
            self._disconnect(linger=False)
            raise

    @property
    def knows_its_ranks(self) -> bool:
        """False if the process group was made after the stage had opened."""
        run = self._run
        return self.loop.ranks() == (run.rank, run.ranks) and (run.ranks == 1 or is_connected() == bool(self._channel))

    def advance(self) -> None:
        """The work of a step at which some is due. Only the policy's `LeakError` gets out."""
        run, progress, stop = self._run, self.progress, self._stop
        progress.wake(False)
        if self._failures < _MOST_FAILURES and (progress.steps <= 1 or stop.pending or excepthook.has_room()):
            try:
                self._observe()
                progress.sleep_until(*self._observer.next_due())
            except Exception as error:
                run.errors.caught("watching", error)
                self._failures += not isinstance(error, MemoryError)
                progress.sleep_until(NEVER, run.clock.now() + _REST_SECONDS)
            self.attend()
        elif self._failures >= _MOST_FAILURES:
            progress.sleep_until(NEVER, math.inf)
        if stop.pending and not self.ended:
            progress.wake()
            self._stop_if_due()
        elif stop.request is None:
            run.actions.resume()

    def attend(self) -> None:
        """Answer whoever has asked through the log folder."""
        if self._run.writes and not self.ended:
            try:
                self._census.attend(self.progress.at.axis)
            except Exception as error:
                self._run.errors.caught("taking a census", error)

    def end_epoch(self) -> None:
        self.progress.end_epoch()
        self._stop.end_epoch()

    def draw_last_point(self) -> None:
        """For the loop's own loggers, which get none at the stage's end."""
        with self._run.errors.contained("watching"):
            if self.progress.steps and not self.ended:
                self._mark()
                self._reporter.sample(self._run.sampler.read(), forced=True)

    def next_run(self) -> None:
        """The loop has moved on to another model, as a script does from one fold to the next."""
        self._run.tracker.runs_in_stage += 1
        self._run_is_counted = False
        self.progress.sleep_until(0, 0.0)

    def saved(self, failure: str = "") -> None:
        """Finish the request that is being carried out. `failure` says why an awaited checkpoint was not written."""
        run, request, step = self._run, self._stop.request, self.progress.at.axis
        if request is None or self.ended:
            return
        outcome = self._tell_of_checkpoint(failure) or saving.unsaved(request.why_unsaved)
        with self._acting_on([request.trigger]):
            run.actions.resume()
        # The next collective of training would pair up with one of the save's, and hang or corrupt the job.
        stuck = self._channel is not None and self._channel.others_stuck
        if not request.abort and not stuck:
            self._stop.go_on()
            return
        if not request.checkpoint:
            run.errors.speaker.warn(outcome.text)
        result = "" if outcome.saved else outcome.text
        run.journal.note("action", step, trigger=request.trigger, action="abort", result=result)
        self.end("aborted")
        headline = f"the policy stopped the run at step {step:,}"
        if not request.abort:
            headline = f"the checkpoint at step {step:,} failed on this rank, and others are still waiting in it"
        details = [describe(finding, ranks=run.ranks) for finding in request.findings]
        raise LeakError("\n".join([f"{headline}; {outcome.text}", *details]), request.findings)

    def explain(self, error: BaseException) -> None:
        with self._run.errors.contained("explaining the out-of-memory error"):
            at = self._mark()
            with main_thread.held():
                self._blame_earlier_runs()
                alarm, result = self._observer.explain(error, at)
            self._run.journal.note("oom", at.axis, **result.entry())
            self._run.journal.text(result.message, at.axis)
            self._act([alarm], [vars(row) for row in result.census.rows[:_LARGEST_HOLDERS]])

    def end(self, outcome: str, *, walk: bool = True) -> None:
        """`walk` is false where the user's variables are already being torn down."""
        if self.ended:
            return
        run = self._run
        self.ended = self.status.ended = True
        self.loop.close()
        try:
            self._tell_of_checkpoint("the run ended before the Trainer had saved")
            with run.errors.contained("diagnosis"):
                if self.progress.steps and outcome in ("finished", "error"):
                    # After an error the last inspection stands, so that Ctrl-C is not kept waiting for another.
                    with main_thread.held():
                        alarms = self._observer.conclude(self._mark(), walk=walk and outcome == "finished")
                    self._act(alarms)
            run.actions.resume()
            with run.errors.contained("watching"):
                self._observer.close()
                self._reporter.unexplained(self._observer.unexplained())
                if run.writes and self.progress.steps:
                    sweep.current().end_run(self._observer.forecaster, run.tracker.standing())
                self._mark()
                self._reporter.findings([], () if outcome == "oom" else self._observer.result.largest, forced=True)
                if self.progress.steps:
                    self._reporter.sample(run.sampler.read(), forced=True)
            with run.errors.contained("closing"):
                run.journal.end_stage(self.progress.at.axis, outcome)
                if run.policy.warns and self.progress.steps and run.rank == 0:
                    others = self._channel.count("found") - self._has_findings if self._channel else 0
                    self._reporter.last_line(outcome, max(0, others))
        finally:
            run.tracker.end_stage()
            run.sampler.close()
            self._disconnect(linger=outcome == "aborted")

    def discard(self) -> None:
        """Drop a stage that has done nothing yet, with its files."""
        self.ended = True
        self._run.journal.discard()
        self._disconnect(linger=False)

    def _mark(self) -> Position:
        return self.progress.mark(self.loop.axis())

    def _observe(self) -> None:
        at, channel, first = self._mark(), self._channel, self._observer.curves.step == 0
        if at.boundary:
            self._run.journal.epoch(at.axis, at.epoch)
        if first:
            self._adopt_user_code()
        if first and self._run.writes:
            self.status.is_stream = self.loop.is_stream(at.phase)
        if at.train_step and self.loop.unit == "step":
            self.status.is_stream = False
        if self.loop.unit != self._run.tracker.unit:
            self._run.tracker.unit = self.loop.unit
            self._run.journal.note("unit", at.axis, name=self.loop.unit)
        with main_thread.held():
            alarms = self._observer.observe(at, channel.host.neighbours if channel else (0.0, 0.0))
        if not self._run_is_counted:
            alarms = [*(alarms or ()), *self._count_run()]
        if alarms is None:
            return
        if channel:
            channel.host.own = self._observer.host_use()
            if self._observer.is_urgent:
                channel.exchange()
        self._reporter.sample(forced=any(not alarm.repeated for alarm in alarms))
        self._act(alarms)

    def _count_run(self, *, dying: bool = False) -> list[Alarm]:
        run, self._run_is_counted = self._run, True
        with run.errors.contained("diagnosis"), main_thread.held():
            if run.writes:
                readings = run.sampler.read_all() if dying else {**self._observer.curves.latest, **run.sampler.read()}
                own_stage, step = run.tracker.runs_in_stage == 1, self.progress.at.axis
                return sweep.current().begin_run(run, self.loop, readings, step, own_stage=own_stage, dying=dying)
        return []

    def _blame_earlier_runs(self) -> None:
        """Enter their findings for the explanation, which names them, so they raise no alarm of their own."""
        if not self._run_is_counted:
            self._count_run(dying=True)
        elif self._run.writes:
            sweep.current().review_death(self._run, self._observer.curves.latest, self.progress.at.axis)

    def _act(self, alarms: list[Alarm], largest: Sequence[Mapping[str, object]] = ()) -> None:
        run = self._run
        self._reporter.findings(alarms, largest or self._observer.result.largest)
        if self.status.is_stream and not self.ended:
            self._note_leaks_at_end()
        if not alarms:
            return
        if not all(alarm.repeated for alarm in alarms):
            run.journal.flush_in_step()  # an action may hang, or the process be killed in it
        standing = run.tracker.of_this_stage
        if self._channel and standing and not self._has_findings:
            self._has_findings = True
            self._channel.count("found", 1)
        with self._acting_on(alarm.trigger for alarm in alarms if not alarm.repeated):
            request = run.actions.run(alarms, self.progress.at.axis, standing, self.loop.seeds)
        if request and not self.ended:  # a run that has finished is not stopped
            self._stop.ask(request)

    def _acting_on(self, triggers: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """A snapshot inspects. Other actions leave the main thread running, since the user's may wait for it."""
        actions = (action for trigger in triggers for action in self._run.policy.actions_for(trigger))
        inspects = any(action.name == "snapshot" for action in actions)
        return main_thread.held() if inspects else contextlib.nullcontext()

    def _note_leaks_at_end(self) -> None:
        """SIGTERM may end a stream without warning, so the record says which findings that would make leaks."""
        run = self._run
        growing = [each for each in run.tracker.standing() if each.finding.status == "growing" and not each.missed]
        leaks = [each.number for each in growing if self._observer.would_end_as_leak(each.suspect)]
        if leaks != self._leaks_at_end:
            self._leaks_at_end = leaks
            run.journal.note("leaks_at_end", self.progress.at.axis, ids=leaks)
            run.journal.flush()

    def _stop_if_due(self) -> None:
        run, present = self._run, None
        with run.errors.contained("stopping"):
            present = self._stop.arrive(self.loop, self._observer.curves.seconds_per_step)
        if (request := self._stop.request) is None:
            return
        if request.checkpoint:
            present = present or "incomplete"
            self._outcome = saving.save(run, self.loop, self._channel, present, self._claims, stopping=request.abort)
        if not self.loop.is_saving:
            self.saved()

    def _tell_of_checkpoint(self, failure: str) -> saving.Outcome | None:
        """Write what came of the checkpoint to the console and the record, once. None if there was none to make."""
        self._claims.close()
        run, request, outcome = self._run, self._stop.request, self._outcome
        if outcome is None or request is None:
            return None
        self._outcome = None
        if failure:
            outcome = saving.unsaved(failure)
        if not outcome.saved:
            run.errors.speaker.warn(outcome.text)
        elif run.rank == 0:
            run.errors.speaker.inform(outcome.text)
        run.journal.note("action", self._mark().axis, trigger=request.trigger, action="checkpoint", result=outcome.text)
        run.journal.flush()
        return outcome

    def _adopt_user_code(self) -> None:
        """The code that runs the loop or defines the model is the user's, even if it is an installed package."""
        main = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
        for name in (
            *frames.running_modules()[-1:],
            *(type(seed).__module__ for seed in self.loop.seeds().values()),
            main,
        ):
            if not servers.is_server(name):
                user_code.adopt(name)

    def _disconnect(self, *, linger: bool) -> None:
        self._run.errors.speaker.join(self._run.rank, self._run.ranks)
        if self._channel:
            self._channel.close(linger=linger)
