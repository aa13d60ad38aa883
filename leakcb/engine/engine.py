"""`Engine`: the whole interface through which an adapter drives leakcb."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
import weakref
from typing import Any

from leakcb.cluster.child_findings import Relay
from leakcb.engine import excepthook, sweep, termination
from leakcb.engine.loop import Loop
from leakcb.engine.run import Run
from leakcb.engine.stage import Stage, StageStatus
from leakcb.model.findings import Finding, LeakError
from leakcb.model.folders import AnyPath
from leakcb.policy.loading import load_policy
from leakcb.policy.schema import Policy
from leakcb.support import clock as clocks
from leakcb.support import console, frames, switches
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.oom_errors import comes_from_lack_of_memory

# A batch-size finder runs out of memory on purpose, many times over, within a stage's first steps.
_TRIAL_STEPS, _TRIAL_SECONDS = 5, 30.0
_FINDER = "accelerate.utils.memory"
# A short burst of requests may be all that a test sends, so these are looked at as they come.
_PROMPT_STEPS = 256
_open_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """Runs one stage at a time. Any thread may call it, and nothing global keeps it alive.

    Args:
        plain_loop: The loop that a step belongs to when no other has begun.
        embedded: For an engine inside an assertion. It writes no files, hooks nothing and cannot be turned off.
    """

    stage: Stage | None = None
    _is_behind = False
    _run: Run | None
    _expected: Loop | None
    _disabled: bool
    _aborted: tuple[int, str, list[Finding]] | None
    """The thread that the policy has stopped, and what it was told."""

    def __init__(
        self,
        policy: Policy,
        log_dir: AnyPath | None,
        plain_loop: Loop,
        *,
        clock: clocks.Clock | None = None,
        embedded: bool = False,
    ) -> None:
        self.policy = policy
        self.plain_loop = plain_loop
        self._log_dir = log_dir
        self._embedded = embedded
        self._given_clock = clock
        self._inherited: list[Finding] = []
        self._relay: Relay | None = None
        self._reset()
        self._announce()

    def serve_trainers(self) -> None:
        """Stages will begin from a Trainer's hooks, perhaps in processes whose findings should come back here."""
        self._relay = Relay()

    def expect(self, loop: Loop) -> None:
        """Name the stage to open if memory runs out before any has begun."""
        self._expected = loop

    def open(self) -> None:
        """Begin the plain loop before its first step, so that a kill within that step leaves a record."""
        with self._locked():
            if self.stage is None and self._relay is None:
                first = self._run is None
                self.begin(self.plain_loop)
                self._opened_early = first

    def begin(self, loop: Loop, *, alone: bool = False) -> None:
        """Open a stage. `alone` is for one that the other ranks may not be opening."""
        with self._locked():
            if self._disabled:
                return
            self._aborted = None
            self._discard_if_unused()
            # A Trainer's stage that is still open was left by an error that someone caught.
            left_by = "oom" if _FINDER in frames.running_modules() else "error"
            self._end("finished" if self.loop is self.plain_loop else left_by)
            console.release()
            with self.errors.contained("starting"):
                self._run = self._run or Run(
                    self.policy, self._log_dir, loop, self._clock, self.errors, writes=not self._embedded
                )
                self.stage = Stage(self._run, loop, alone=alone)
                _open_engines.add(self)
                self._announce()
            self._disabled = self.stage is None  # A start that failed would fail at every step.

    def step(self, phase: str) -> None:
        """Count one batch. Raises `LeakError` if the policy stops the run."""
        stage = self.stage
        if stage is None or stage.progress.count(phase):
            self.advance(stage, phase)

    def advance(self, stage: Stage | None, phase: str) -> None:
        """The rare half of `step`: do the work that is due in `stage`, or open one if there was none."""
        if stage is None:
            self._first_step(phase)
            return
        # A thread does not wait for another's inspection, and a step inside an action starts none.
        lock = self._locked()
        if lock.acquire(blocking=False):
            try:
                if stage is self.stage and not self._advancing:
                    self._advance(stage, phase)
            finally:
                lock.release()

    def end_epoch(self) -> None:
        if stage := self.stage:
            stage.end_epoch()

    def count(self, phase: str) -> None:
        """As `step`, but past the first few hundred the work that falls due is left for `catch_up`."""
        stage = self.stage
        if stage is None or stage.progress.steps < _PROMPT_STEPS:
            self.step(phase)
        elif stage.progress.count(phase):
            self._is_behind = True

    def catch_up(self) -> None:
        """Do the work that `count` has left. Raises `LeakError` if the policy stops the run."""
        if self._is_behind and (stage := self.stage):
            self._is_behind = False
            self.advance(stage, stage.progress.phase)

    def attend(self) -> None:
        """Answer a request for a census while no steps come."""
        lock = self._locked()
        if lock.acquire(blocking=False):
            try:
                if self.stage and not self._advancing:
                    self.stage.attend()
            finally:
                lock.release()

    def next_run(self) -> None:
        """Within one stage, the steps from here on train another model."""
        if stage := self.stage:
            stage.next_run()

    def draw_last_point(self) -> None:
        """Training is about to end, and the Trainer's loggers are still open."""
        with self._locked():
            if self.stage:
                self.stage.draw_last_point()

    def saved(self, failure: str = "") -> None:
        """The loop has written its checkpoint, or `failure` says why not. Raises `LeakError` if the run is to stop."""
        with self._locked():
            try:
                if self.stage:
                    self.stage.saved(failure)
            finally:
                self._forget_if_ended()

    def end(self, outcome: str = "finished", *, walk: bool = True) -> None:
        """Give the final verdict and flush the files."""
        with self._locked():
            self._end(outcome, walk=walk)

    def fail(self, error: BaseException, loop: Loop | None = None) -> None:
        """An error is passing through `loop`. It is never changed, kept or swallowed."""
        excepthook.release_reserve()
        with self._locked(), self.errors.contained("closing"):
            out_of_memory = comes_from_lack_of_memory(error)
            if out_of_memory and (excepthook.is_new(error) or self.stage) and not self._is_another_trial():
                if self.stage is None:
                    self.begin(loop or self._expected or self.plain_loop, alone=True)
                if self.stage:
                    self._explained_at = time.monotonic()
                    self._opened_early = False
                    self.stage.explain(error)
            if self.stage:
                self._end("oom" if out_of_memory else "error", error=error)

    def disable(self) -> None:
        """End the stage, and begin no other."""
        with self._locked():
            self._end("finished")
            self._disabled = True

    @property
    def loop(self) -> Loop | None:
        """The loop of the open stage."""
        return self.stage.loop if self.stage and self._pid == os.getpid() else None

    @property
    def is_watching(self) -> bool:
        return self.loop is not None

    @property
    def status(self) -> StageStatus | None:
        return self.stage.status if self.stage else None

    @property
    def findings(self) -> list[Finding]:
        own = self._run.tracker.findings if self._run else self._inherited
        return self._relay.merged(own) if self._relay and self.stage is None else list(own)

    @property
    def growing_at_end(self) -> list[Finding]:
        """The findings that the last inspection still saw growing."""
        entries = self._run.tracker.entries if self._run else []
        growing = [entry.finding for entry in entries if not entry.missed]
        return [each for each in self.findings if each in growing]

    @property
    def unexplained(self) -> dict[str, float]:
        """By memory, the bytes of growth that the last stage has left unexplained."""
        return self._run.unexplained if self._run else {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the policy and the findings so far, and watches on its own."""
        kept = ("policy", "_log_dir", "plain_loop", "_embedded", "_given_clock", "_relay")
        return {**{name: vars(self)[name] for name in kept}, "_inherited": self.findings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def __del__(self) -> None:
        if self.stage:
            self.end(walk=False)

    def _reset(self) -> None:
        """Set all the state that belongs to one process."""
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._clock = self._given_clock or clocks.default()
        self.errors = InternalErrors()
        self._disabled = switches.is_disabled() and not self._embedded
        self.stage = self._run = self._expected = self._aborted = None
        self._advancing = False
        self._opened_early = False
        """Whether the stage was opened before its first step, and has done nothing yet."""
        self._explained_at = -math.inf

    def _locked(self) -> threading.RLock:
        # A forked child must not write to its parent's files, or wait for its lock.
        if self._pid != os.getpid():
            self._reset()
        return self._lock

    def _announce(self) -> None:
        if not self._disabled and not self._embedded:
            excepthook.listen(self)
            switches.announce(self)

    def _first_step(self, phase: str) -> None:
        if self._disabled:
            return
        with self._locked():
            # An abort stops every thread. Only the one that has caught it may begin again with a step.
            if self._aborted and self._aborted[0] != threading.get_ident():
                raise LeakError(*self._aborted[1:])
            if self.stage is None:
                self.begin(self.plain_loop)
        if self.stage:
            self.step(phase)

    def _advance(self, stage: Stage, phase: str) -> None:
        if self._opened_early and not stage.knows_its_ranks:
            self.begin(self.plain_loop)
            self.step(phase)
            return
        self._opened_early = False
        self._advancing = True
        try:
            stage.advance()
        except LeakError as error:
            self._aborted = (threading.get_ident(), str(error), error.findings)
            raise
        finally:
            self._advancing = False
            self._forget_if_ended()

    def _is_another_trial(self) -> bool:
        is_early = self.stage is None or self.stage.progress.steps < _TRIAL_STEPS
        return is_early and time.monotonic() < self._explained_at + _TRIAL_SECONDS

    def _discard_if_unused(self) -> None:
        if self._opened_early and self.stage:
            self.stage.discard()
            self.stage = self._run = None
        self._opened_early = False

    def _end(self, outcome: str, *, walk: bool = True, error: BaseException | None = None) -> None:
        try:
            if self.stage:
                self.stage.end(outcome, walk=walk, error=error)
        finally:
            self._forget_if_ended()
            if self._expected is None:
                excepthook.forget(self)
            findings = self._run.tracker.findings if self._run else []
            if self.policy.warns and not switches.observers and any(each.unit == "run" for each in findings):
                sweep.current().between_stages(_NextRun(self._log_dir))

    def _forget_if_ended(self) -> None:
        if self.stage and self.stage.ended:
            self.stage = None
            self._opened_early = False
            if self._relay and self._run:
                with self.errors.contained("passing the findings to the parent process"):
                    self._relay.send(self._run.rank, self._run.tracker.findings)


class _NextRun:
    """Hears of an error between two runs of a sweep that is filling memory, as when the next model cannot be built."""

    is_watching = False

    def __init__(self, log_dir: AnyPath | None) -> None:
        self._log_dir = log_dir

    def fail(self, error: BaseException) -> None:
        if comes_from_lack_of_memory(error):
            Engine(load_policy("warn"), self._log_dir, Loop()).fail(error)


@atexit.register
def _end_all() -> None:
    for engine in list(_open_engines):
        engine.end(walk=False)


def _disable_services() -> None:
    """The process is told to end, and the requests that it still answers must not begin another stage."""
    for engine in list(_open_engines):
        if (status := engine.status) and status.is_stream:
            engine.disable()


termination.enders.insert(0, _disable_services)
