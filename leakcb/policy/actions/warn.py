"""`warn` prints an alarm through the `leakcb` logger."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from leakcb.model.findings import Finding, describe, place, time_left
from leakcb.model.gauges import HANDLES, Memory
from leakcb.policy.actions.base import ActionContext, BuiltIn
from leakcb.support import console


class Warn(BuiltIn):
    """A finding is printed whole once. A later `oom_soon` for it takes one line."""

    for_each_alarm = True

    def run(self, context: ActionContext, options: Mapping[str, Any]) -> str | None:
        alarm = context.alarm
        if alarm.message:
            self.speaker.warn(alarm.message, f"{alarm.trigger} {alarm.memory.kind}")
            return ""
        finding = alarm.findings[0]
        if alarm.trigger != "oom_soon" or not self.policy.lists(finding.status, "warn"):
            self._print_whole(finding)
        elif not any(each.findings and each.findings[0].memory == finding.memory for each in context.earlier):
            # No earlier alarm at this step was about this memory, so its forecast has not just been printed.
            self._print_forecast(finding, alarm.memory)
        # A resolved finding is printed, but the record lists no action for it.
        return None if alarm.trigger == "resolved" else ""

    def _print_whole(self, finding: Finding) -> None:
        if self.speaker.may_print(f"{finding.status} {finding.cause} {finding.holder} {finding.location}"):
            console.warn(describe(finding, ranks=self.journal.ranks))

    def _print_forecast(self, finding: Finding, memory: Memory) -> None:
        what = "file descriptors" if memory == HANDLES else f"memory {place(memory)}"
        held_by = f"; held by {finding.holder}" if finding.holder else ""
        self.speaker.warn(f"{what} will run out in about {time_left(finding)}{held_by}", f"soon {finding.holder}")
