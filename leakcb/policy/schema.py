"""A policy as people write it (`PolicyConfig`) and as the monitor uses it (`Policy`)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leakcb.model.findings import Event

TRIGGERS = ("growing", "leak", "pressure", "oom_soon", "oom")

# The built-in actions, each with the defaults of its options. `policy/runner.py` carries them out.
BUILT_INS: dict[str, dict[str, Any]] = {
    "warn": {},
    "empty_cache": {"cooldown": 60.0},
    "snapshot": {"keep": 5},
    "checkpoint": {},
    "abort": {},
}


@dataclass
class PolicyConfig:
    """The keys and their defaults, and the structured config behind the Hydra group.

    Each value has several spellings (`warn` or `[warn]`, `90%` or `0.9`), which OmegaConf's types cannot express.
    So Hydra checks the keys, and `load_policy` the values.
    """

    on_growing: Any = field(default_factory=lambda: ["warn"])
    on_leak: Any = field(default_factory=lambda: ["warn"])
    on_pressure: Any = field(default_factory=list)
    on_oom_soon: Any = field(default_factory=lambda: ["warn"])
    on_oom: Any = field(default_factory=lambda: ["warn"])
    pressure_at: Any = 0.9
    oom_soon_at: Any = None
    memory_limit: Any = None
    ignore: Any = field(default_factory=list)


@dataclass(frozen=True)
class ActionSpec:
    """An action as a policy lists it: a built-in with all its `options`, or the user's `function`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    function: Callable[[Event], object] | None = None

    @property
    def built_in(self) -> str | None:
        """None for the user's function, which may have any name."""
        return None if self.function else self.name


@dataclass(frozen=True)
class Policy:
    """A checked policy.

    `actions` has every trigger, with its actions in the order written. `pressure_at` is a share of the limit.
    `oom_soon_at` is the share of the headroom that growth must have taken for `oom_soon`, unless the limit is imminent.
    `memory_limit` is in bytes, by `host`, a kind of device (`cuda`) or one device (`cuda:0`); the rest is detected.
    """

    actions: dict[str, tuple[ActionSpec, ...]]
    pressure_at: float = PolicyConfig.pressure_at
    memory_limit: dict[str, int] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    oom_soon_at: float = 0.0

    @property
    def warns(self) -> bool:
        return any(self.lists(trigger, "warn") for trigger in self.actions)

    def lists(self, trigger: str, built_in: str) -> bool:
        return any(action.built_in == built_in for action in self.actions.get(trigger, ()))

    def actions_for(self, trigger: str) -> tuple[ActionSpec, ...]:
        if trigger != "resolved":
            return self.actions[trigger]
        # A policy has no key for a finding that is resolved. That is printed whenever findings are.
        if self.lists("growing", "warn") or self.lists("leak", "warn"):
            return (ActionSpec("warn"),)
        return ()
