"""Leak or buffer? A curve cannot tell. What the holder is, and what the code does with it, can."""

from __future__ import annotations

from dataclasses import dataclass, replace

from leakcb.code.bounds import BoundStatus
from leakcb.code.holder_usage import HolderUsage
from leakcb.detection.series import Rise
from leakcb.leaks import thresholds
from leakcb.leaks.catalogue.entry import GrowthKind
from leakcb.leaks.holders import kinds
from leakcb.leaks.inspection import Inspection
from leakcb.model.evidence import Advice, Behaviour, ExpectedEnd
from leakcb.support import frames

NO_GRAD = Advice(
    "Autograd is on and no backward runs, so each result keeps its graph and activations.",
    "Run the loop inside `with torch.no_grad():`; as a bare statement it does nothing. "
    "If the loop needs gradients, detach what it keeps.",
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
_FAILED = Advice(
    "{name} keeps growing: the code that should limit or clear it does not run, or removes too little.",
    "Check that its limit is set, and that as much is removed as is added; or clear {name} once it has been used.",
)
_MAYBE_BOUNDED = Advice(
    "{name} keeps growing. The code tests it against a limit, whose value could not be read.",
    "Check that the limit is set and fits in memory. If it does, add the holder to `ignore`.",
)
_UNREAD = Advice(
    "{name} keeps growing. Too much code deals with it to tell whether any of that limits it.",
    "Check that something limits or clears {name}. If it does, add the holder to `ignore`.",
)
_EACH_PASS = Advice(
    "{name} gains entries in every validation pass and is never cleared.",
    "Call {name}.clear() after each pass; in Lightning, in on_validation_epoch_end.",
)
_MEMO = Advice(
    "{name} keeps an entry for each key, and new keys keep coming.",
    "Bound it, as functools.lru_cache(maxsize=...) does, use keys that repeat, or pop each entry once it is done with.",
)
_KEYED = Advice(
    "{name} gains entries under new keys, and nothing removes them.",
    "Delete each entry once it is done with, as with {name}.pop(key), or limit its size and evict the oldest.",
)
_FILLED = Advice(
    "The records in {name} are changed in place, so each keeps what was put into it.",
    "Work on a copy of the record, as with dict(record) or copy.copy(record), or delete the field after use.",
)
_NEVER_INTENDED = Behaviour(never_intended=True)
_PLAIN = (kinds.TENSORS, kinds.OBJECTS)

Reading = tuple[Behaviour, Advice]


@dataclass(frozen=True)
class Holder:
    """A growing holder, as measured and as read from the code."""

    kind: kinds.HolderKind
    usage: HolderUsage
    bound_status: BoundStatus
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
    known: GrowthKind | None
    """What the catalogue of libraries' holders says of it."""
    in_library_call: bool
    """Whether it is a variable of a library's function that is still running."""
    traced: bool
    """Whether it was seen to grow while its code was traced."""

    def advice(self, if_plain: Advice) -> Advice:
        return if_plain if self.kind in _PLAIN else self.kind.advice


def behaviour_of(holder: Holder, inspection: Inspection) -> Reading:
    behaviour, advice = (
        _by_kind(holder, inspection)
        or _by_bound(holder, inspection)
        or _as_results(holder, inspection)
        or _by_clearing(holder, inspection)
        or _by_boundaries(holder, inspection)
    )
    # Finding no bound proves nothing where the code that adds to the holder was neither read nor seen to run.
    # Records that are filled in end with the last record, unless they are a data set's, whose epochs tell.
    if not (holder.usage.understood or holder.traced or holder.known or (holder.in_dataset and holder.usage.fills)):
        behaviour = replace(behaviour, unbounded=False)
    if holder.rise.last.at.step < inspection.at.step:  # It has not grown since the last inspection.
        behaviour = replace(behaviour, outlived=False)
    return behaviour, advice


def _by_kind(holder: Holder, inspection: Inspection) -> Reading | None:
    """The kinds that no program means, even if they would level off some day."""
    kind, usage, rise, bound_status = holder.kind, holder.usage, holder.rise, holder.bound_status
    fault = _NEVER_INTENDED, kind.advice
    capped = (bound_status.bounded and not bound_status.flushed) or bound_status.doubtful or bound_status.pending
    cleared = bound_status.cleared or bound_status.flushed
    limited = capped or cleared or holder.bound is not None
    first_epoch = inspection.awaits_boundary(rise.epochs)
    for_one_epoch = first_epoch and holder.items < thresholds.EPOCH_HANDLES
    needless_graphs = kind is kinds.GRAPHS and not usage.backpropagated
    if kind is kinds.HOOKS:
        may_be_removed = for_one_epoch and not usage.discards_result
        return (Behaviour(unbounded=True, expected_end=ExpectedEnd()), kind.advice) if may_be_removed else fault
    least_waste = thresholds.LIMITED_WASTE_SIZE if limited else thresholds.VIEWS_SIZE
    if kind in (kinds.VIEWS, kinds.ARRAY_VIEWS) and holder.size >= least_waste:
        return fault
    if needless_graphs and not rise.trains and holder.bound is None:
        return _NEVER_INTENDED, NO_GRAD
    if needless_graphs and usage.spent and cleared and not capped and holder.size >= least_waste:
        return fault
    if limited or usage.memo:
        return None
    if needless_graphs or kind is kinds.SHARED_TENSORS:
        return fault
    if kind is kinds.GRAPHS and not usage.spent and rise.epochs < thresholds.EPOCHS_OUTLIVED:
        return Behaviour(expected_end=ExpectedEnd()), _UNTIL_CLEARED  # an episode's steps wait for one backward
    if kind in (kinds.FILES, kinds.THREADS) and not holder.in_dataset and not for_one_epoch:
        return fault
    backlog = holder.items >= thresholds.QUEUE_ITEMS and rise.rises >= thresholds.QUEUE_RISES
    return fault if kind is kinds.QUEUE and backlog and not first_epoch else None


def _by_bound(holder: Holder, inspection: Inspection) -> Reading | None:
    bound_status = holder.bound_status
    if holder.bound:
        items_per_step = holder.rise.rate / holder.rise.last.count
        steps = max(0.0, holder.bound - holder.items) / items_per_step if holder.items else None
        return Behaviour(expected_end=ExpectedEnd(firm=True, steps=steps)), BOUNDED
    if bound_status.bounded:
        return Behaviour(
            expected_end=ExpectedEnd(firm=True, steps=bound_status.steps)
        ), _UNTIL_CLEARED if bound_status.flushed else BOUNDED
    if not (bound_status.pending or bound_status.doubtful):
        return None
    advice = holder.advice(_UNREAD if holder.usage.unread else _MAYBE_BOUNDED)
    # An unknown bound is never a leak, but the user hears of growth that goes on from epoch to epoch.
    waits = bound_status.pending or inspection.awaits_boundary(holder.rise.epochs)
    return Behaviour(expected_end=ExpectedEnd() if waits else None), advice


def _as_results(holder: Holder, inspection: Inspection) -> Reading | None:
    """What one finite pass of inference gathers for its caller, or for attention."""
    usage, left = holder.usage, inspection.run_length.phase_steps_left
    if holder.rise.trains or holder.rise.epochs > 1 or holder.kind not in (*_PLAIN, kinds.JOINED, kinds.METRIC):
        return None
    if left is None and inspection.run_length.serves and not usage.attended:
        return None  # A server's requests are no pass.
    if usage.read_whole or usage.attended or holder.in_library_call or holder.known is GrowthKind.RESULTS:
        # Code that reads the results after its loop expects that loop to end.
        expected_end = ExpectedEnd(firm=left is not None or usage.read_whole, steps=left)
        is_trainers = not holder.users and "transformers.trainer" in frames.running_modules()
        return Behaviour(expected_end=expected_end), _PREDICTIONS if is_trainers else RESULTS
    # One validation pass is too little to judge by. The next ones show whether it is cleared.
    return (Behaviour(expected_end=ExpectedEnd(steps=left)), holder.kind.advice) if inspection.at.train_step else None


def _by_clearing(holder: Holder, inspection: Inspection) -> Reading | None:
    """Code that shrinks the holder excuses growth until its boundary passes without a shrink."""
    if not holder.bound_status.cleared or holder.kind is kinds.QUEUE:
        return None
    period, epochs, run_length = holder.bound_status.period, holder.rise.epochs, inspection.run_length
    if period is None or epochs < period or holder.rising_floors < min(2, period + 1):
        steps = run_length.epoch_steps_left if period == 1 else None
        return Behaviour(
            expected_end=ExpectedEnd(steps is not None and not run_length.only_epoch, steps)
        ), _UNTIL_CLEARED
    return Behaviour(unbounded=epochs > period, outlived=epochs > period + 1), holder.advice(_UNCLEARED)


def _by_boundaries(holder: Holder, inspection: Inspection) -> Reading:
    usage, rise, run_length = holder.usage, holder.rise, inspection.run_length
    failed = _UNCLEARED if rise.epochs and not usage.all_limits else _FAILED
    advice = holder.advice(_MEMO if usage.memo else failed if holder.bound_status.failed else holder.kind.advice)
    if usage.fills or (usage.keyed and advice == holder.kind.advice):
        advice = holder.advice(_FILLED if usage.fills else _KEYED)
    is_cache = usage.memo or usage.table or holder.kind is kinds.CACHED_FUNCTION
    always_added_to = holder.users and bool(usage.sites) and not (usage.conditional or usage.fills or is_cache)
    steady = rise.late_share >= thresholds.STEADY or (always_added_to and not usage.keyed)
    if always_added_to and steady and rise.passes >= thresholds.EPOCHS_OUTLIVED:
        return Behaviour(unbounded=True, outlived=True), holder.advice(_EACH_PASS)
    of_samples = holder.in_dataset and not always_added_to and not _is_endless(inspection)
    if of_samples and rise.epochs < thresholds.EPOCHS_OUTLIVED and not run_length.only_epoch:
        # It will be full when each sample has been seen.
        return Behaviour(
            expected_end=ExpectedEnd(steps=None if inspection.at.epoch else run_length.epoch_steps_left)
        ), advice
    never_read = always_added_to and not usage.read_whole and not holder.in_dataset
    # Where the first epoch is the whole run, its end excuses only what is gathered to be read then.
    pointless = run_length.only_epoch and (of_samples or not usage.read_whole)
    if inspection.awaits_boundary(rise.epochs) and not pointless:
        expected_end = ExpectedEnd(steps=None if never_read else run_length.epoch_steps_left)
        return Behaviour(unbounded=never_read, expected_end=expected_end), advice
    if not steady:
        return Behaviour(expected_end=ExpectedEnd()), advice
    epochs = thresholds.EPOCHS_OUTLIVED if always_added_to else thresholds.EPOCHS_OUTLIVED_IF_UNSURE
    outlived = rise.epochs >= epochs and holder.rising_floors >= 2
    outlived |= _has_outlasted(holder, inspection, sure=always_added_to)
    return Behaviour(unbounded=True, outlived=outlived), advice


def _is_endless(inspection: Inspection) -> bool:
    """Whether the steps are inference with no known end, and so no pass over a data set."""
    return not inspection.at.train_step and inspection.run_length.phase_steps_left is None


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
