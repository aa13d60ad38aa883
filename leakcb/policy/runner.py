"""Runs a policy's actions in the order written."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from leakcb.model.findings import Event, Finding
from leakcb.policy.actions.base import ONLY_STOPS, Alarm, BuiltIn, Occasion
from leakcb.policy.schema import BUILT_INS, Action, Policy
from leakcb.probes.sampler import Sampler
from leakcb.record.journal import Journal
from leakcb.support.clock import Clock
from leakcb.support.internal_errors import InternalErrors

_CLASSES: dict[str, type[BuiltIn]] = {
    name: importlib.import_module(f"leakcb.policy.actions.{name}").Action for name in BUILT_INS
}


@dataclass(frozen=True)
class StopRequest:
    """One rank's request that all ranks stop at the same step, to save a checkpoint, to abort, or both."""

    checkpoint: bool
    abort: bool
    trigger: str
    about: str
    """Identifies the reason, and is the same on all ranks that ask for the same one."""
    findings: tuple[Finding, ...]
    why_unsaved: str = "the policy does not ask for a checkpoint"


class ActionRunner:
    """Saving and stopping are only requested here. The actions after a checkpoint wait until `resume` is called."""

    def __init__(
        self, policy: Policy, journal: Journal, sampler: Sampler, clock: Clock, errors: InternalErrors
    ) -> None:
        self._policy, self._journal, self._errors = policy, journal, errors
        self._built_ins = {name: cls(policy, journal, sampler, errors.speaker, clock) for name, cls in _CLASSES.items()}
        self._waiting: list[tuple[Action, Occasion]] = []

    def run(
        self, alarms: Sequence[Alarm], step: int, standing: list[Finding], seeds: Callable[[], Mapping[str, object]]
    ) -> StopRequest | None:
        done: list[BuiltIn] = []
        stops: list[Event] = []
        for index, alarm in enumerate(alarms):
            event = Event(alarm.trigger, step, alarm.findings or tuple(standing), self._journal.log_dir)
            occasion, waits = Occasion(alarm, event, tuple(alarms[:index]), seeds), False
            for action in self._policy.actions_for(alarm.trigger):
                built_in = None if action.function else self._built_ins[action.name]
                if alarm.repeated and not (built_in and built_in.repeats):
                    continue
                if built_in and action.name in alarm.skips:
                    continue
                if built_in and (built_in.saves or built_in.stops):
                    stops.append(event)
                    waits |= built_in.saves
                elif built_in and built_in in done and not built_in.for_each_alarm:
                    continue
                elif waits:
                    self._waiting.append((action, occasion))
                else:
                    self._run(action, occasion)
                done += [built_in] if built_in else []
        if not stops:
            return None
        about = " ".join(sorted({f"{each.trigger} {[f.holder for f in each.findings[:1]]}" for each in stops}))
        saves, aborts = any(each.saves for each in done), any(each.stops for each in done)
        # One rank's request to save must not stand in for another's to stop.
        about += f" {aborts}"
        request = StopRequest(saves, aborts, stops[-1].trigger, about, tuple(standing or stops[-1].findings))
        if any(alarm.skips == ONLY_STOPS for alarm in alarms):
            return replace(request, why_unsaved="the run was saved earlier and has no room left to do that again")
        return request

    def resume(self) -> None:
        """Call once the checkpoint is saved, or will not be."""
        while self._waiting:
            self._run(*self._waiting.pop(0))

    def _run(self, action: Action, occasion: Occasion) -> None:
        event = occasion.event
        with self._errors.contained(f"the action {action.name}"):
            if action.function:
                action.function(event)
            result = "" if action.function else self._built_ins[action.name].run(occasion, action.options)
            if result:
                self._errors.speaker.inform(result, action.name + event.trigger)
            if result is not None:
                self._journal.note("action", event.step, trigger=event.trigger, action=action.name, result=result)
                self._journal.flush()
