"""Runs a policy's actions. `checkpoint` and `abort` are only requested here, since all ranks must agree on a step."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from leakcb.model.findings import Event, Finding, describe, format_duration, place, prefix
from leakcb.model.sizes import format_bytes
from leakcb.policy.schema import Action, Policy
from leakcb.policy.snapshot import Snapshots
from leakcb.probes import malloc
from leakcb.probes.sampler import Sampler
from leakcb.record.journal import Journal
from leakcb.support import console
from leakcb.support.internal_errors import InternalErrors

# Regaining less than this share of the limit does not help.
_USEFUL_SHARE = 0.01
_LONGEST_BACKOFF = 64


@dataclass(frozen=True)
class Alarm:
    """A trigger that has fired, or a finding that is `resolved`."""

    trigger: str
    findings: tuple[Finding, ...]
    memory: str = ""
    share: float = 0.0
    repeated: bool = False
    """Pressure that goes on; only `empty_cache` runs again."""
    message: str = ""


@dataclass(frozen=True)
class Request:
    checkpoint: bool
    abort: bool
    trigger: str
    about: str
    """The same on all ranks that ask for the same reason."""
    findings: tuple[Finding, ...]


class Actions:
    def __init__(self, policy: Policy, journal: Journal, sampler: Sampler, faults: InternalErrors) -> None:
        self._policy, self._journal, self._sampler, self._faults = policy, journal, sampler, faults
        self._snapshots = Snapshots(journal)
        self._empty_at = 0.0
        self._backoff = 1

    @property
    def warns(self) -> bool:
        return any(self._lists(trigger, "warn") for trigger in self._policy.actions)

    def would_empty_cache(self) -> bool:
        return time.perf_counter() >= self._empty_at and self._lists("pressure", "empty_cache")

    def run(
        self, alarms: list[Alarm], step: int, standing: list[Finding], seeds: Callable[[], Mapping[str, object]]
    ) -> Request | None:
        """A built-in runs once, however many triggers fire at this step."""
        done: set[str] = set()
        printed: set[str] = set()
        stops: list[Event] = []
        for alarm in alarms:
            if alarm.trigger == "resolved":
                if self._lists("growing", "warn") or self._lists("leak", "warn"):
                    self._warn(alarm, printed)
                continue
            event = Event(alarm.trigger, step, alarm.findings or tuple(standing), self._journal.log_dir)
            for action in self._policy.actions[alarm.trigger]:
                built_in = "" if action.function else action.name
                if (alarm.repeated and built_in != "empty_cache") or (built_in in done and built_in != "warn"):
                    continue
                done.add(built_in or "warn")
                if built_in in ("checkpoint", "abort"):
                    stops.append(event)
                    continue
                with self._faults.contained(f"the action {action.name}"):
                    result = self._warn(alarm, printed) if built_in == "warn" else self._act(action, event, seeds)
                    if result is not None:
                        self._journal.note("action", step, trigger=alarm.trigger, action=action.name, result=result)
        self._journal.flush()
        if not stops:
            return None
        about = " ".join(sorted({f"{e.trigger} {[f.holder for f in e.findings[:1]]}" for e in stops}))
        findings = tuple(standing or stops[-1].findings)
        return Request("checkpoint" in done, "abort" in done, stops[-1].trigger, about, findings)

    def tell(self, text: str, about: str = "") -> None:
        if self._faults.may_print(about or text):
            console.warn(f"{prefix(self._journal.rank, self._journal.ranks)}: {text}")

    def _lists(self, trigger: str, name: str) -> bool:
        return any(action.name == name and not action.function for action in self._policy.actions[trigger])

    def _act(self, action: Action, event: Event, seeds: Callable[[], Mapping[str, object]]) -> str | None:
        if action.function:
            action.function(event)
            return ""
        if action.name == "empty_cache":
            result = self._empty_cache(action.options["cooldown"])
        else:
            result = self._snapshots.take(event, action.options["keep"], seeds(), list(self._sampler.devices))
        if result and self._faults.may_print(action.name + event.trigger):
            console.inform(f"{prefix(self._journal.rank, self._journal.ranks)}: {result}")
        return result

    def _warn(self, alarm: Alarm, printed: set[str]) -> str | None:
        if alarm.trigger == "pressure":
            self.tell(f"memory {place(alarm.memory)} is {alarm.share:.0%} full", f"pressure {alarm.memory[:4]}")
        elif alarm.trigger == "oom":
            self.tell(alarm.message, "oom")
        elif alarm.trigger == "oom_soon" and (first := alarm.findings[0]).memory not in printed:
            if self._lists(first.status, "warn"):
                left = f"{first.steps_to_oom or 0:,} steps ({format_duration(first.seconds_to_oom or 0)})"
                what = "file descriptors" if alarm.memory == "handles" else f"memory {place(alarm.memory)}"
                blame = f"; held by {first.holder}" if first.holder else ""
                self.tell(f"{what} will run out in about {left}{blame}", f"soon {first.holder}")
            else:
                self._print(first, printed)
        elif alarm.trigger != "oom_soon":
            self._print(alarm.findings[0], printed)
        return None if alarm.trigger == "resolved" else ""

    def _print(self, finding: Finding, printed: set[str]) -> None:
        printed.add(finding.memory)
        if self._faults.may_print(f"{finding.status} {finding.cause} {finding.holder} {finding.location}"):
            console.warn(describe(finding, ranks=self._journal.ranks))

    def _empty_cache(self, cooldown: float) -> str | None:
        if time.perf_counter() < self._empty_at:
            return None
        before = self._sampler.read()
        gc.collect()
        for device in self._sampler.devices.values():
            device.empty_cache()
        malloc.trim_heap()
        after = self._sampler.read()
        held = ("host/used", *(f"{name}/{'driver' if name == 'mps' else 'reserved'}" for name in self._sampler.devices))
        regained = {gauge.split("/")[0]: max(0, before[gauge] - after[gauge]) for gauge in held if gauge in after}
        # A device's cache refills at the next step; only what the allocator could not reuse is a gain.
        gains = [
            (before[f"{memory}/used"] - after[f"{memory}/used"])
            / after.get(f"{memory}/limit", before[f"{memory}/used"])
            for memory in regained
        ]
        helped = max(gains, default=0) >= _USEFUL_SHARE
        self._backoff = 1 if helped else min(_LONGEST_BACKOFF, 2 * self._backoff)
        pause = cooldown if helped else max(1.0, cooldown) * self._backoff
        self._empty_at = time.perf_counter() + pause
        amounts = ", ".join(f"{format_bytes(size)} {place(memory)}" for memory, size in regained.items())
        rest = "" if helped else f"; the rest is in use, so the next try waits {format_duration(pause)}"
        return f"empty_cache regained {amounts}{rest}"
