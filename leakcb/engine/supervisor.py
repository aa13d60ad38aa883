"""One stage from its start to its end: acts on its alarms, keeps it in touch with other ranks, and closes it."""

from __future__ import annotations

import os
import sys
import time

from leakcb.cluster import channel as distributed
from leakcb.diagnosis import post_mortem
from leakcb.diagnosis.suspects import RunLength
from leakcb.engine import excepthook
from leakcb.engine.coordinated_stop import CoordinatedStop
from leakcb.engine.loop import Driver
from leakcb.engine.run import Run
from leakcb.engine.stage import Stage
from leakcb.model.findings import Finding
from leakcb.policy.actions import Alarm
from leakcb.support import console, user_code

_MAX_FAILURES = 3


class Supervisor:
    def __init__(self, name: str, run: Run, driver: Driver, *, alone: bool = False) -> None:
        self.name, self.run, self.driver = name, run, driver
        self.ended = self._found = False
        self._failures = 0
        together = run.ranks > 1 and not alone and distributed.is_connected()
        self._channel = channel = distributed.Channel(name, run.rank, run.ranks) if together else None
        try:
            run.open_folder(driver, channel)
            self.stage = Stage(run, driver)
            self._halting = CoordinatedStop(name, self.stage, channel)
            run.sampler.restart()
            run.rounds.count(name)
            run.journal.stage(name, run.axis)
            if channel:
                run.faults.may_print = channel.may_print
        except BaseException:
            self._disconnect(linger=False)
            raise

    def advance(self, phase: str) -> None:
        """The slow half of a step. No failure of its own gets out."""
        run, stage, channel = self.run, self.stage, self._channel
        if stage.steps > 1 and not self._halting.pending and not excepthook.has_room():
            return
        try:
            if channel:
                run.sampler.neighbours_bytes, run.neighbours_rate = channel.neighbours
            alarms = stage.sample(phase)
            if stage.steps == 1:
                alarms += self._first_step()
            if channel:
                self._share(channel)
            self._record_changes()
            self._act(alarms)
        except Exception as error:
            run.faults.caught("watching", error)
            self._failures += not isinstance(error, MemoryError)
            pause = 1 if self._failures < _MAX_FAILURES else 1e9
            stage.due_step, stage.due_time = 1 << 62, time.perf_counter() + pause
        if self._halting.pending and not self.ended:
            stage.due_step = 0
            self._halting.carry_out(phase, self.end)

    def epoch_end(self) -> None:
        self.stage.epoch_end()
        self._halting.epoch_end()
        if self._halting.pending:
            self.stage.due_step = 0

    def end(self, outcome: str, *, walk: bool = True) -> None:
        if self.ended or os.getpid() != self.run.pid:
            return
        self.ended = True
        try:
            self._close(outcome, walk=walk)
        finally:
            self.run.ledger.end_stage()
            self.run.sampler.close()
            self._disconnect(linger=outcome == "aborted")

    def explain_oom(self, error: BaseException) -> None:
        run, stage = self.run, self.stage
        with run.faults.contained("explaining the out-of-memory error"):
            stage.investigator.watching.poll(stage.steps, stop=True)
            readings = {**run.sampler.read_all(), **run.sampler.read()}
            stage.at = at = stage.moment(stage.at.phase)
            memory = post_mortem.memory_of(error, list(run.sampler.devices))
            entries = run.ledger.standing(memory)
            growth = stage.curves.recent_growth(memory)
            grown = max([growth.size if growth else 0, *(entry.suspect.size for entry in entries)])
            findings = tuple(entry.finding for entry in entries)
            result = post_mortem.examine(
                error, memory, at.axis, readings, findings, grown, self.driver.seeds(), run.sampler.devices.get(memory)
            )
            run.journal.note("oom", at.axis, verdict=result.verdict, message=result.message)
            run.journal.text(result.message, at.axis)
            stage.investigator.largest = [vars(row) for row in result.census.rows[:12]]
            self._act([Alarm("oom", findings, memory, message=result.message)])

    def _close(self, outcome: str, *, walk: bool) -> None:
        run, stage = self.run, self.stage
        with run.faults.contained("diagnosis"):
            if stage.steps and outcome == "finished":
                self._act(stage.conclude(walk=walk))
            else:
                stage.record_state([])
        with run.faults.contained("watching"):
            stage.hidden_peaks.finish(stage.curves)
            stage.investigator.close()
            if stage.steps:
                stage.at = stage.moment(stage.at.phase)
                stage.curves.latest.update(run.sampler.read())
                stage.report(forced=True)
        with run.faults.contained("closing"):
            self._record_changes(figures=True)
            run.axis = stage.at.axis
            run.journal.note("end", run.axis, outcome=outcome)
            run.journal.flush(wait=True)
            if run.actions.warns and stage.steps and run.rank == 0:
                self._print_verdict(outcome)

    def _disconnect(self, *, linger: bool) -> None:
        self.run.faults.may_print = lambda _: True
        if self._channel:
            self._channel.close(linger=linger)

    def _first_step(self) -> list[Alarm]:
        run, stage = self.run, self.stage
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
                if entry := run.ledger.enter(suspect, "growing", stage.at, RunLength(), None):
                    news.append(entry)
            stage.record_state(news)
            run.ledger.end_stage()  # no look within this stage can confirm or resolve these
        return [Alarm("growing", (entry.finding,)) for entry in news]

    def _record_changes(self, *, figures: bool = False) -> None:
        """A finding can change its holder, line or forecast without being news. The record must not keep the old."""
        journal = self.run.journal
        for entry in self.run.ledger.entries:
            old, new = journal.recorded.get(entry.number), entry.finding
            if old and old is not new and (old != new if figures else _gist(old) != _gist(new)):
                journal.finding(entry.number, new, self.stage.at.axis, news=False)

    def _standing(self) -> list[Finding]:
        return [finding for finding in self.run.ledger.findings if finding.status != "resolved"]

    def _act(self, alarms: list[Alarm]) -> None:
        if not alarms:
            return
        if self._channel and not self._found and self._standing():
            self._found = True
            self._channel.count("found", 1)
        request = self.run.actions.run(alarms, self.stage.at.axis, self._standing(), self.driver.seeds)
        if request and not self.ended:  # a run that has finished is not stopped
            self._halting.ask(request)

    def _share(self, channel: distributed.Channel) -> None:
        curves = self.stage.curves
        growths = (curves.footprint_growth("host"), curves.worker_growth())
        used = curves.latest.get("host/used", 0) + curves.latest.get("workers/private", 0)
        channel.own = (used, sum(growth.rate for growth in growths if growth))

    def _print_verdict(self, outcome: str) -> None:
        standing, steps = self._standing(), self.stage.train_steps or self.stage.steps
        leaks = sum(finding.status == "leak" for finding in standing)
        parts = [f"{leaks} leak{'s' * (leaks != 1)}"] * bool(leaks)
        parts += [f"{len(standing) - leaks} growing"] * (len(standing) > leaks)
        verdict = " and ".join(parts) or ("no finding" if outcome == "oom" else "no leak")
        if standing and standing[0].holder:
            verdict += f" ({standing[0].holder})"
        others = self._channel.count("found") - self._found if self._channel else 0
        if self.run.ranks > 1:
            verdict += " on rank 0" + f", and findings on {others} other rank{'s' * (others != 1)}," * (others > 0)
        ending = {"aborted": ", then aborted", "oom": ", then out of memory"}.get(outcome, "")
        if self.run.sampler.missing:
            ending += f", though {' and '.join(self.run.sampler.missing)} could not be read"
        say = console.warn if standing or others > 0 else console.inform
        say(f"leakcb: {verdict} in {steps:,} step{'s' * (steps != 1)}{ending}; curves and record in {self.run.log_dir}")


def _gist(finding: Finding) -> tuple[object, ...]:
    return finding.status, finding.cause, finding.holder, finding.location
