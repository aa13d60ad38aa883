"""What a built-in action is, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from leakcb.model.findings import Event, Finding
from leakcb.model.gauges import HOST, Memory
from leakcb.policy.schema import Policy
from leakcb.probes.sampler import Sampler
from leakcb.record.journal import Journal
from leakcb.support.clock import Clock
from leakcb.support.internal_errors import Speaker

# Values for `Alarm.skips`.
ONLY_WARNS = ("checkpoint", "abort")
ONLY_SAVES = ("abort",)
ONLY_STOPS = ("checkpoint",)


@dataclass(frozen=True)
class Alarm:
    """A trigger that has fired, or a finding that is `resolved`."""

    trigger: str
    findings: tuple[Finding, ...] = ()
    memory: Memory = HOST
    message: str = ""
    repeated: bool = False
    """True for pressure that has raised an alarm before, and goes on."""
    skips: tuple[str, ...] = ()
    """The built-in actions that do not run, since its evidence is too weak or it is too late for them."""


@dataclass(frozen=True)
class ActionContext:
    """One alarm, as an action gets it."""

    alarm: Alarm
    event: Event
    earlier: tuple[Alarm, ...]
    """The alarms that came before it at the same step."""
    seeds: Callable[[], Mapping[str, object]]
    """Gives the objects to walk first, by name."""


@dataclass(eq=False)
class BuiltIn(ABC):
    """One instance serves a whole run."""

    policy: Policy
    journal: Journal
    sampler: Sampler
    speaker: Speaker
    clock: Clock

    for_each_alarm = False
    """Whether it runs for each of the alarms at one step, and not only for the first."""
    repeats = False
    """Whether it runs again while pressure goes on."""

    @abstractmethod
    def run(self, context: ActionContext, options: Mapping[str, Any]) -> str | None:
        """Return what was done, for the console and the record; None if nothing was."""
