"""One stage from its start to its end: acts on its alarms, stops it in step with other ranks, and closes it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

from leakcb.diagnosis import post_mortem, user_code
from leakcb.diagnosis.suspects import Plan
from leakcb.distributed import Channel
from leakcb.driver import Driver
from leakcb.findings import Finding, LeakError, describe, prefix
from leakcb.policy.actions import Alarm, Request
from leakcb.reporting import console
from leakcb.run import Run
from leakcb.stage import Stage

# A batch-size finder runs out of memory on purpose, many times over.
_OOM_QUIET_SECONDS = 30.0
_MAX_FAILURES = 3


class Supervisor(Stage):
    def __init__(self, name: str, run: Run, driver: Driver, channel: Channel | None) -> None:
        super().__init__(run, driver)
        self.name, self.ended = name, False
        self._channel = channel
        self._request: Request | None = None
        self._failures = 0
        self._stopping = False
        run.sampler.restart()
        run.rounds.count(name)
        run.journal.stage(name, run.axis)
        if channel:
            channel.position, run.actions.may_print = self._check_in, channel.may_print

    def advance(self, phase: str) -> None:
        """The slow half of a step. Raises nothing but `LeakError`."""
        run, channel = self.run, self._channel
        try:
            if channel:
                run.sampler.neighbours_bytes, run.neighbours_rate = channel.neighbours
            alarms = self.sample(phase)
            if self.steps == 1:
                alarms += self._first_step()
            if channel:
                self._share(channel)
            self._act(alarms)
        except Exception as error:
            run.faults.report("watching", f"watching failed ({type(error).__name__}: {error})")
            self._failures += not isinstance(error, MemoryError)
            self.due_step, self.due_time = 1 << 62, time.perf_counter() + (1 if self._failures < _MAX_FAILURES else 1e9)
        if self._request or (channel and channel.holding):
            self.due_step = 0
            self._halt(phase)

    def end(self, outcome: str, *, walk: bool = True) -> None:
        run = self.run
        if self.ended or os.getpid() != run.pid:
            return
        self.ended = True
        with run.faults.contained("the last look"):
            if self.steps and outcome == "finished":
                self._act(self.conclude(walk=walk))  # what it requests is dropped: the run has finished
            elif self.steps:
                self.record_state([])
        with run.faults.contained("closing"):
            self.investigator.close()
            if self.steps:
                self.at = self.moment(self.at.phase)
                self.curves.latest.update(run.sampler.read())
                self.report(forced=True)
            run.axis = self.at.axis
            run.journal.note("end", run.axis, outcome=outcome)
            run.journal.flush(wait=True)
            if run.actions.warns and self.steps:
                self._print_verdict(outcome)
        run.ledger.end_stage()
        run.sampler.close()
        run.actions.may_print = lambda _: True
        if self._channel:
            self._channel.position = lambda: 0
            self._channel.close(linger=outcome == "aborted")

    def explain_oom(self, error: BaseException) -> None:
        run, now = self.run, time.perf_counter()
        if now < run.oom_explained_at + _OOM_QUIET_SECONDS:
            return
        run.oom_explained_at = now
        with run.faults.contained("explaining the out-of-memory error"):
            self.investigator.watching.poll(self.steps, stop=True)
            readings = {**run.sampler.read_slow(self.steps, now, forced=("heap", "limits")), **run.sampler.read()}
            self.at = self.moment(self.at.phase)
            memory = post_mortem.memory_of(error, list(run.sampler.devices))
            entries = run.ledger.standing(memory)
            growth = self.curves.recent_growth(memory)
            grown = max([growth.size if growth else 0, *(entry.suspect.size for entry in entries)])
            findings = tuple(entry.finding for entry in entries)
            result = post_mortem.examine(error, memory, self.at.axis, readings, findings, grown, self.driver.seeds())
            run.journal.note("oom", self.at.axis, verdict=result.verdict, message=result.message)
            run.journal.text(result.message, self.at.axis)
            self.investigator.largest = [vars(row) for row in result.census.rows[:12]]
            self._act([Alarm("oom", findings, memory, message=result.message)])

    def _first_step(self) -> list[Alarm]:
        run = self.run
        # The code that runs the loop is the user's, even if it is an installed package.
        for frame in user_code.stack(sys._getframe())[-1:]:
            user_code.adopt(frame.f_globals.get("__name__"))
        for seed in self.driver.seeds().values():
            user_code.adopt(type(seed).__module__)
        user_code.adopt(getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", ""))
        if not self.driver.repeats or run.rations.rounds.balance(time.perf_counter()) <= 0:
            return []
        news = []
        with run.rations.rounds.spending(), run.faults.contained("diagnosis"):
            for suspect in run.rounds.suspects(self.name, self.driver.seeds()):
                if entry := run.ledger.enter(suspect, "growing", self.at, Plan(), None):
                    news.append(entry)
            self.record_state(news)
            run.ledger.end_stage()  # no look within this stage can confirm or resolve these
        return [Alarm("growing", (entry.finding,)) for entry in news]

    def _standing(self) -> list[Finding]:
        return [finding for finding in self.run.ledger.findings if finding.status != "resolved"]

    def _act(self, alarms: list[Alarm]) -> None:
        if not alarms:
            return
        channel = self._channel
        if channel and any(alarm.trigger in ("leak", "growing") for alarm in alarms):
            channel.count("findings", 1)
        request = self.run.actions.run(alarms, self.at.axis, self._standing(), self.driver.seeds)
        if request and not self.ended and not self._stopping and not (channel and channel.propose(request)):
            earlier = self._request or request
            both = (request.checkpoint or earlier.checkpoint, request.abort or earlier.abort)
            self._request = Request(*both, request.findings)

    def _share(self, channel: Channel) -> None:
        latest = self.curves.latest
        growths = (self.curves.footprint_growth("host"), self.curves.worker_growth())
        used = latest.get("host/used", 0) + latest.get("workers/private", 0)
        channel.own = (used, sum(growth.rate for growth in growths if growth))

    def _check_in(self) -> int:
        self.due_step = 0
        return self.train_steps or self.steps

    def _halt(self, phase: str) -> None:
        """Checkpoint and abort, if this is the step for it."""
        run, driver, channel = self.run, self.driver, self._channel
        together = channel is not None and channel.holding
        request = self._request
        if channel and together:
            # Ranks take the same training steps, but not always as many validation batches.
            trains = self.train_steps > 0 or self.name in ("fit", "train")
            request = channel.due(self.train_steps or self.steps) if phase == "train" or not trains else None
        saves = request is not None and request.checkpoint and driver.can_save()
        if request is None or (saves and not driver.is_resumable(phase)):
            return
        self._request = None
        patience = 3 * self.curves.seconds_per_step
        all_here = (
            channel.meet(everyone=driver.saves_together, seconds=patience) if channel and together else not channel
        )
        self.at = self.moment(phase)
        if saves and not all_here:
            run.faults.report("ranks", "not all ranks reached the same step, so no checkpoint was saved")
        elif saves:
            with run.faults.contained("the action checkpoint"):
                result = driver.save(run.log_dir)
                run.journal.note("action", self.at.axis, trigger="", action="checkpoint", result=result)
                if run.rank == 0:
                    console.inform(f"{prefix(run.rank, run.ranks)}: {result}")
        if request.abort:
            self._stopping = True
            driver.stop(self._aborter(request))

    def _aborter(self, request: Request) -> Callable[[], LeakError]:
        def finish() -> LeakError:
            self.run.journal.note("action", self.at.axis, trigger="", action="abort", result="")
            self.end("aborted")
            details = [describe(finding, ranks=self.run.ranks) for finding in request.findings]
            return LeakError(
                "\n".join([f"the policy stopped the run at step {self.at.axis:,}", *details]), request.findings
            )

        return finish

    def _print_verdict(self, outcome: str) -> None:
        run, standing = self.run, self._standing()
        if run.rank:
            return
        leaks = sum(finding.status == "leak" for finding in standing)
        parts = [f"{leaks} leak{'s' * (leaks != 1)}"] * bool(leaks)
        parts += [f"{len(standing) - leaks} growing"] * (len(standing) > leaks)
        verdict = " and ".join(parts) or "no leak"
        if standing and standing[0].holder:
            verdict += f" ({standing[0].holder})"
        if self._channel and not standing and self._channel.count("findings"):
            verdict = "no leak on rank 0, but findings on other ranks,"
        steps = self.train_steps or self.steps
        ending = {"aborted": ", then aborted", "oom": ", then out of memory"}.get(outcome, "")
        say = console.warn if standing else console.inform
        say(f"leakcb: {verdict} in {steps:,} step{'s' * (steps != 1)}{ending}; curves and record in {run.log_dir}")
