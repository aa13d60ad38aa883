"""What the loop's own trackers, such as W&B and MLflow, are given: the curves, the findings' text and a verdict."""

from __future__ import annotations

import time
from collections import deque

from leakcb.cluster.channel import Channel
from leakcb.engine.loop import Loop, Notice
from leakcb.engine.run import Run
from leakcb.model.findings import Finding, describe, without_forecast, worst_first
from leakcb.model.gauges import Readings
from leakcb.model.position import Position
from leakcb.model.secrets import without_credentials
from leakcb.record import tensorboard
from leakcb.support.time_budget import LOGGERS

# A run gets the first of these that applies.
_VERDICTS = ("leak", "oom", "growing", "unexplained", "unknown", "resolved", "clean")
# MLflow refuses a longer tag.
_MOST_CHARACTERS = 5000
# The budget alone would leave a short run a point or two. So a tracker that answers within this time gets one
# whenever the steps have grown by this factor.
_QUICK_SECONDS, _SPACING = 0.03, 1.5
# A tracker that has taken this long hears of later findings only at the stage's end.
_STALL_SECONDS = 10


class TrackerFeed:
    """Only rank 0 has trackers. The other ranks leave a finding for it in the channel."""

    def __init__(self, run: Run, loop: Loop, channel: Channel | None) -> None:
        self._run = run
        self._loop = loop
        self._channel = channel
        self._throttle = run.budgets.throttle(LOGGERS)
        self._costs = deque([LOGGERS.usual_seconds], maxlen=3)
        self._last = Position(0, axis=-1)
        self._has_stalled = False

    def curves(self, readings: Readings, at: Position, *, forced: bool) -> None:
        run = self._run
        is_sparse = self._throttle.cost <= _QUICK_SECONDS and at.step >= _SPACING * self._last.step
        if at.axis <= self._last.axis or not (forced or is_sparse or self._throttle.is_due(at.step)):
            return
        self._last = at
        # A logger may wait for a server, so its cost is not CPU time.
        start = time.perf_counter()
        with run.errors.contained("passing the curves to the Trainer's loggers"):
            self._loop.log(tensorboard.scalars(readings), at.axis, run.journal.draw_in)
        # A tracker's first call is slow, and any other may be, so only several in a row say that it is.
        self._costs.append(run.clock.cost(time.perf_counter() - start, LOGGERS.usual_seconds))
        self._throttle.done(at.step, min(self._costs))

    def news(self, finding: Finding | None) -> None:
        """`finding` is None for an out-of-memory error. A run that is killed later keeps what it is given now."""
        if self._channel and self._run.rank and finding:
            self._channel.first(f"told {finding.status}", describe(finding, ranks=self._run.ranks))
        if not self._has_stalled:
            start = time.perf_counter()
            self._send([], finished=False)
            self._has_stalled = time.perf_counter() - start > _STALL_SECONDS

    def conclude(self, last_line: str, outcome: str, *, other_ranks: int) -> None:
        texts = [last_line]
        for status in ("leak", "growing"):
            if other_ranks and self._channel and (text := self._channel.first(f"told {status}", "")):
                self._run.journal.verdicts.add(status)
                texts.append(text)
                break
        self._send(texts, finished=outcome == "finished")

    def _send(self, first: list[str], *, finished: bool) -> None:
        """It covers every stage of the record, so that a clean test does not hide the leak of the fit before it."""
        run = self._run
        journal = run.journal
        findings = worst_first(journal.recorded.values())
        verdict = min({"clean", *journal.verdicts, *(each.status for each in findings)}, key=_VERDICTS.index)
        told = [describe(without_forecast(each) if finished else each, ranks=run.ranks) for each in findings]
        text = without_credentials("\n\n".join(filter(None, [*first, journal.explanation, *told])))
        fields = {"leakcb_verdict": verdict, "leakcb_report": text[:_MOST_CHARACTERS]}
        with run.errors.contained("passing the verdict to the Trainer's loggers"):
            self._loop.tell(Notice(fields, _VERDICTS.index(verdict), journal.run))
