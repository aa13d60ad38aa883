"""Leak or buffer? A curve cannot tell; what the holder is, and what the code does with it, can."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from leakcb.detection.series import Rise
from leakcb.diagnosis.suspects import Inspection, Verdict
from leakcb.model.sizes import MIB
from leakcb.usage.holder_usage import HolderUsage

# A cache whose keys begin to repeat falls short of this share of its growth in the second half.
_STEADY = 0.42
_MOST_SCOPED = 256


@dataclass(frozen=True)
class Evidence:
    rise: Rise
    rising_floors: int
    """Epoch boundaries at which the holder was measured during the rise."""
    size: float
    topic: str
    items: float
    bound: float | None
    users: bool
    """Whether the container is the user's own, and not a library's."""
    in_dataset: bool
    discards_handle: bool
    """Whether the line throws away the handle by which a hook could be removed."""


class Ruling(NamedTuple):
    verdict: Verdict
    topic: str
    horizon: float | None = None
    leak_at_end: bool = False


def judge(look: Inspection, evidence: Evidence, intent: HolderUsage) -> Ruling:
    return (
        _by_kind(look, evidence, intent)
        or _by_bound(evidence, intent)
        or _as_results(look, evidence, intent)
        or _by_clearing(look, evidence, intent)
        or _by_boundaries(look, evidence, intent)
    )


def _by_kind(look: Inspection, evidence: Evidence, intent: HolderUsage) -> Ruling | None:
    """What nobody means, even if it would level off some day."""
    topic, rise = evidence.topic, evidence.rise
    limited = intent.bounded or intent.cleared or evidence.bound is not None
    # A few dozen hooks or files may be meant to last for one epoch.
    scoped = evidence.items < _MOST_SCOPED and look.awaits_boundary(rise.epochs)
    if topic == "hooks":
        return Ruling("waiting" if scoped and not evidence.discards_handle else "leak", topic, None, True)
    if topic in ("views", "array_views") and evidence.size >= (32 if limited else 4) * MIB:
        return Ruling("leak", topic)
    if topic == "graph_list" and not rise.trains and not intent.backpropagated and evidence.bound is None:
        return Ruling("leak", "no_grad")
    wasted = topic == "graph_list" and intent.spent and not intent.backpropagated
    if wasted and intent.cleared and not intent.bounded and evidence.size >= 32 * MIB:
        return Ruling("leak", topic)
    if limited or intent.memo:
        return None
    if topic == "graph_list" and not intent.backpropagated:
        return Ruling("leak", topic)
    if topic == "graph_list" and not intent.spent and rise.epochs < 2:  # an episode's steps, waiting for one backward
        return Ruling("waiting", "until_cleared")
    if topic == "shared_tensors" or (topic in ("files", "threads") and not evidence.in_dataset and not scoped):
        return Ruling("leak", topic)
    if topic == "queue" and evidence.items >= 48 and rise.rises >= 5 and not look.awaits_boundary(rise.epochs):
        return Ruling("leak", topic)
    return None


def _by_bound(evidence: Evidence, intent: HolderUsage) -> Ruling | None:
    bound = evidence.bound or intent.bound
    # Code that drops one element while adding many has a limit in name only.
    if not (bound or intent.bounded) or (bound and not evidence.bound and evidence.items > 2 * bound + 16):
        return None
    rise = evidence.rise
    per_step = rise.size / rise.last.count / rise.steps
    return Ruling(
        "expected", "bounded", max(0.0, bound - evidence.items) / per_step if bound and evidence.items else None
    )


def _as_results(look: Inspection, evidence: Evidence, intent: HolderUsage) -> Ruling | None:
    """What one pass of inference gathers for its caller, or a library for itself, such as a key-value cache."""
    if (
        evidence.rise.trains
        or evidence.rise.epochs > 1
        or evidence.topic not in ("tensors", "objects", "joined", "metric")
    ):
        return None
    if intent.read_whole or intent.attended or not evidence.users:
        return Ruling("expected", "results", look.plan.phase_steps_left)
    return Ruling("waiting", evidence.topic, look.plan.phase_steps_left) if look.at.train_step else None


def _by_clearing(look: Inspection, evidence: Evidence, intent: HolderUsage) -> Ruling | None:
    """Code that shrinks the holder excuses growth until its boundary passes without a shrink."""
    if not intent.cleared or evidence.topic == "queue":
        return None
    period, epochs, plan = intent.period, evidence.rise.epochs, look.plan
    if period is None or epochs < period or evidence.rising_floors < min(2, period + 1):
        horizon = plan.epoch_steps_left if period == 1 else None
        sure = horizon is not None and not plan.only_epoch
        return Ruling("expected" if sure else "waiting", "until_cleared", horizon)
    topic = "uncleared" if evidence.topic in ("tensors", "objects") else evidence.topic
    return Ruling("leak", topic) if epochs > period + 1 else Ruling("growing", topic, None, epochs > period)


def _by_boundaries(look: Inspection, evidence: Evidence, intent: HolderUsage) -> Ruling:
    rise = evidence.rise
    cache = intent.memo or intent.table or evidence.topic == "decorator"
    topic = "memo" if intent.memo and evidence.topic in ("tensors", "objects") else evidence.topic
    plain = evidence.users and bool(intent.sites) and not intent.conditional and not cache
    steady = rise.late_share >= _STEADY or (plain and not intent.keyed)
    if plain and rise.passes >= 2 and steady:
        return Ruling("leak", "each_pass" if topic in ("tensors", "objects") else topic)
    if evidence.in_dataset and not plain and rise.epochs < 2:  # it will be full when each sample has been seen
        return Ruling("waiting", topic, look.plan.epoch_steps_left if look.at.epoch == 0 else None)
    unread = plain and not intent.read_whole and not evidence.in_dataset
    if look.awaits_boundary(rise.epochs) and not (look.plan.only_epoch and unread):
        return Ruling("waiting", topic, None if unread else look.plan.epoch_steps_left, unread)
    if not steady:
        return Ruling("waiting", topic)
    outlived = rise.epochs >= (2 if plain else 3) and evidence.rising_floors >= 2
    return Ruling("leak" if outlived else "growing", topic, None, True)
