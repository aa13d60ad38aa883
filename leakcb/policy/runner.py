"""Runs a policy's actions in the order written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from leakcb.model.findings import Event, Finding
from leakcb.policy.actions.base import ONLY_STOPS, ActionContext, Alarm, BuiltIn
from leakcb.policy.actions.empty_cache import EmptyCache
from leakcb.policy.actions.snapshot import Snapshot
from leakcb.policy.actions.warn import Warn
from leakcb.policy.schema import ActionSpec, Policy
from leakcb.probes.sampler import Sampler
from leakcb.record.journal import Journal
from leakcb.support.clock import Clock
from leakcb.support.internal_errors import InternalErrors

_CLASSES: dict[str, type[BuiltIn]] = {"warn": Warn, "empty_cache": EmptyCache, "snapshot": Snapshot}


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
        self._policy = policy
        self._journal = journal
        self._errors = errors
        self._built_ins = {name: cls(policy, journal, sampler, errors.speaker, clock) for name, cls in _CLASSES.items()}
        self._waiting: list[tuple[ActionSpec, ActionContext]] = []

    def run(
        self, alarms: Sequence[Alarm], step: int, standing: list[Finding], seeds: Callable[[], Mapping[str, object]]
    ) -> StopRequest | None:
        """Act on the alarms of one step. An alarm without findings of its own is given the `standing` ones."""
        done: set[str | None] = set()
        stops: list[Event] = []
        for index, alarm in enumerate(alarms):
            event = Event(alarm.trigger, step, alarm.findings or tuple(standing), self._journal.log_dir)
            context = ActionContext(alarm, event, earlier=tuple(alarms[:index]), seeds=seeds)
            is_after_checkpoint = False
            for action in self._policy.actions_for(alarm.trigger):
                if self._skips(action, alarm, done):
                    continue
                done.add(action.built_in)
                if action.built_in in ("checkpoint", "abort"):
                    stops.append(event)
                    is_after_checkpoint |= action.built_in == "checkpoint"
                elif is_after_checkpoint:
                    self._waiting.append((action, context))
                else:
                    self._run(action, context)
        if not stops:
            return None
        reasons = {f"{event.trigger} {[finding.holder for finding in event.findings[:1]]}" for event in stops}
        request = StopRequest(
            checkpoint="checkpoint" in done,
            abort="abort" in done,
            trigger=stops[-1].trigger,
            # One rank's request to save must not stand in for another's to stop.
            about=f"{sorted(reasons)} {'abort' in done}",
            findings=tuple(standing or stops[-1].findings),
        )
        if any(alarm.skips == ONLY_STOPS for alarm in alarms):
            return replace(request, why_unsaved="the run was saved earlier and has no room left to do that again")
        return request

    def resume(self) -> None:
        """Call once the checkpoint is saved, or will not be."""
        while self._waiting:
            action, context = self._waiting.pop(0)
            self._run(action, context)

    def _skips(self, action: ActionSpec, alarm: Alarm, done: set[str | None]) -> bool:
        """`done` has the names of the built-in actions that have had their turn at this step."""
        if action.built_in in alarm.skips:
            return True
        if action.built_in not in self._built_ins:
            return alarm.repeated
        built_in = self._built_ins[action.name]
        if alarm.repeated and not built_in.repeats:
            return True
        return action.name in done and not built_in.for_each_alarm

    def _run(self, action: ActionSpec, context: ActionContext) -> None:
        event = context.event
        with self._errors.contained(f"the action {action.name}"):
            result: str | None = ""
            if action.function:
                action.function(event)
            else:
                result = self._built_ins[action.name].run(context, action.options)
            if result:
                self._errors.speaker.inform(result, action.name + event.trigger)
            if result is not None:
                self._journal.note("action", event.step, trigger=event.trigger, action=action.name, result=result)
                self._journal.flush()
