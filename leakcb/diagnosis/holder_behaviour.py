"""Leak or buffer? A curve cannot tell. What the holder is, and what the code does with it, can."""

from __future__ import annotations

from dataclasses import dataclass

from leakcb.detection.series import Rise
from leakcb.diagnosis import holder_kinds as kinds
from leakcb.diagnosis import thresholds
from leakcb.diagnosis.inspection import Inspection
from leakcb.model.evidence import Advice, Behaviour, Excuse
from leakcb.support import frames
from leakcb.usage.holder_usage import HolderUsage

NO_GRAD = Advice(
    "Autograd is on and no backward runs, so each result keeps its graph and activations.",
    "Run the loop inside `with torch.no_grad():`; as a bare statement it does nothing.",
)
BOUNDED = Advice(
    "{name} has a limit, but memory will run out before it is reached.", "Lower the limit, or keep smaller items."
)
RESULTS = Advice(
    "The results are gathered in memory, and may not all fit.", "Write them out as they come, or keep less of each."
)
_PREDICTIONS = Advice(
    "The Trainer gathers every batch's outputs for compute_metrics.",
    "Keep less of each with preprocess_logits_for_metrics, or gather on the host with eval_accumulation_steps.",
)
_UNTIL_CLEARED = Advice(
    "{name} fills until it is cleared, and that has not happened yet.",
    "Clear it more often, or keep less of each item. If this is meant, add it to `ignore`.",
)
_UNCLEARED = Advice(
    "{name} outlived the epoch's end: the code that should clear it does not run, or removes too little.",
    "Call {name}.clear() at the end of every epoch.",
)
_EACH_PASS = Advice(
    "{name} gains entries in every validation pass and is never cleared.",
    "Call {name}.clear() after each pass; in Lightning, in on_validation_epoch_end.",
)
_MEMO = Advice(
    "{name} keeps an entry for each key, and new keys keep coming.",
    "Bound it, as functools.lru_cache(maxsize=...) does, or use keys that repeat.",
)
_NEVER_INTENDED = Behaviour(never_intended=True)
_PLAIN = (kinds.TENSORS, kinds.OBJECTS)

Reading = tuple[Behaviour, Advice]


@dataclass(frozen=True)
class Holder:
    """A growing holder, as measured and as read from the source."""

    kind: kinds.HolderKind
    usage: HolderUsage
    rise: Rise
    rising_floors: int
    """The epoch boundaries at which it was measured during the rise."""
    size: float
    items: float
    bound: float | None
    """The limit that the container itself declares."""
    users: bool
    """Whether the container is the user's own, and not a library's."""
    in_dataset: bool
    discards_handle: bool
    """Whether the line throws away the handle by which a hook could be removed."""

    def advice(self, if_plain: Advice) -> Advice:
        return if_plain if self.kind in _PLAIN else self.kind.advice


def behaviour_of(holder: Holder, inspection: Inspection) -> Reading:
    return (
        _by_kind(holder, inspection)
        or _by_bound(holder)
        or _as_results(holder, inspection)
        or _by_clearing(holder, inspection)
        or _by_boundaries(holder, inspection)
    )


def _by_kind(holder: Holder, inspection: Inspection) -> Reading | None:
    """The kinds that no program means, even if they would level off some day."""
    kind, usage, rise = holder.kind, holder.usage, holder.rise
    fault = _NEVER_INTENDED, kind.advice
    limited = usage.bounded or usage.cleared or holder.bound is not None
    first_epoch = inspection.awaits_boundary(rise.epochs)
    for_one_epoch = first_epoch and holder.items < thresholds.EPOCH_HANDLES
    needless_graphs = kind is kinds.GRAPHS and not usage.backpropagated
    if kind is kinds.HOOKS:
        may_be_removed = for_one_epoch and not holder.discards_handle
        return (Behaviour(unbounded=True, excuse=Excuse()), kind.advice) if may_be_removed else fault
    least_waste = thresholds.LIMITED_WASTE_SIZE if limited else thresholds.VIEWS_SIZE
    if kind in (kinds.VIEWS, kinds.ARRAY_VIEWS) and holder.size >= least_waste:
        return fault
    if needless_graphs and not rise.trains and holder.bound is None:
        return _NEVER_INTENDED, NO_GRAD
    if needless_graphs and usage.spent and usage.cleared and not usage.bounded and holder.size >= least_waste:
        return fault
    if limited or usage.memo:
        return None
    if needless_graphs or kind is kinds.SHARED_TENSORS:
        return fault
    if kind is kinds.GRAPHS and not usage.spent and rise.epochs < thresholds.EPOCHS_OUTLIVED:
        return Behaviour(excuse=Excuse()), _UNTIL_CLEARED  # an episode's steps wait for one backward
    if kind in (kinds.FILES, kinds.THREADS) and not holder.in_dataset and not for_one_epoch:
        return fault
    backlog = holder.items >= thresholds.QUEUE_ITEMS and rise.rises >= thresholds.QUEUE_RISES
    return fault if kind is kinds.QUEUE and backlog and not first_epoch else None


def _by_bound(holder: Holder) -> Reading | None:
    bound = holder.bound or holder.usage.bound
    # Code that drops one element while adding many has a limit in name only.
    if not (bound or holder.usage.bounded) or (bound and not holder.bound and holder.items > 2 * bound + 16):
        return None
    items_per_step = holder.rise.rate / holder.rise.last.count
    steps = max(0.0, bound - holder.items) / items_per_step if bound and holder.items else None
    return Behaviour(excuse=Excuse(firm=True, steps=steps)), BOUNDED


def _as_results(holder: Holder, inspection: Inspection) -> Reading | None:
    """What one pass of inference gathers for its caller, or a library for itself, such as a key-value cache."""
    usage, left = holder.usage, inspection.run_length.phase_steps_left
    if holder.rise.trains or holder.rise.epochs > 1 or holder.kind not in (*_PLAIN, kinds.JOINED, kinds.METRIC):
        return None
    # A server's requests are no pass, and neither is a stream in which a library has been gathering for a while.
    endless = left is None and (inspection.run_length.serves or not (usage.read_whole or holder.users))
    if endless and not usage.attended and (inspection.run_length.serves or _has_outlasted(holder, inspection)):
        return None
    if usage.read_whole or usage.attended or not holder.users:
        is_trainers = not holder.users and "transformers.trainer" in frames.running_modules()
        return Behaviour(excuse=Excuse(firm=True, steps=left)), _PREDICTIONS if is_trainers else RESULTS
    return (Behaviour(excuse=Excuse(steps=left)), holder.kind.advice) if inspection.at.train_step else None


def _by_clearing(holder: Holder, inspection: Inspection) -> Reading | None:
    """Code that shrinks the holder excuses growth until its boundary passes without a shrink."""
    if not holder.usage.cleared or holder.kind is kinds.QUEUE:
        return None
    period, epochs, run_length = holder.usage.period, holder.rise.epochs, inspection.run_length
    if period is None or epochs < period or holder.rising_floors < min(2, period + 1):
        steps = run_length.epoch_steps_left if period == 1 else None
        return Behaviour(excuse=Excuse(steps is not None and not run_length.only_epoch, steps)), _UNTIL_CLEARED
    return Behaviour(unbounded=epochs > period, outlived=epochs > period + 1), holder.advice(_UNCLEARED)


def _by_boundaries(holder: Holder, inspection: Inspection) -> Reading:
    usage, rise, run_length = holder.usage, holder.rise, inspection.run_length
    advice = holder.advice(_MEMO) if usage.memo else holder.kind.advice
    is_cache = usage.memo or usage.table or holder.kind is kinds.CACHED_FUNCTION
    always_added_to = holder.users and bool(usage.sites) and not usage.conditional and not is_cache
    steady = rise.late_share >= thresholds.STEADY or (always_added_to and not usage.keyed)
    if always_added_to and steady and rise.passes >= thresholds.EPOCHS_OUTLIVED:
        return Behaviour(unbounded=True, outlived=True), holder.advice(_EACH_PASS)
    if holder.in_dataset and not always_added_to and rise.epochs < thresholds.EPOCHS_OUTLIVED:
        # It will be full when each sample has been seen.
        return Behaviour(excuse=Excuse(steps=None if inspection.at.epoch else run_length.epoch_steps_left)), advice
    never_read = always_added_to and not usage.read_whole and not holder.in_dataset
    if inspection.awaits_boundary(rise.epochs) and not (run_length.only_epoch and never_read):
        excuse = Excuse(steps=None if never_read else run_length.epoch_steps_left)
        return Behaviour(unbounded=never_read, excuse=excuse), advice
    if not steady:
        return Behaviour(excuse=Excuse()), advice
    epochs = thresholds.EPOCHS_OUTLIVED if always_added_to else thresholds.EPOCHS_OUTLIVED_IF_UNSURE
    outlived = rise.epochs >= epochs and holder.rising_floors >= 2
    outlived |= _has_outlasted(holder, inspection, sure=always_added_to)
    return Behaviour(unbounded=True, outlived=outlived), advice


def _has_outlasted(holder: Holder, inspection: Inspection, *, sure: bool = False) -> bool:
    """In a run without boundaries and without a known end, such as a service, time stands in for them."""
    at, length, rise = inspection.at, inspection.run_length, holder.rise
    ends = length.steps_left is not None or length.phase_steps_left is not None
    if ends or at.passes or inspection.awaits_boundary(0):
        return False
    seconds = rise.last.at.time - rise.first.at.time
    if rise.trains:  # Buffers in training are meant to fill for a long time.
        return sure and seconds >= thresholds.PATIENCE_SECONDS
    return seconds >= (thresholds.OUTLASTED_SECONDS if sure else thresholds.OUTLASTED_SECONDS_IF_UNSURE)
