"""The causes of mere size, where nothing is kept by mistake: the model, the batch, a tensor, or the activations."""

from __future__ import annotations

from collections import Counter

from leakcb.heap import tree
from leakcb.heap.inventory import ACTIVATIONS, Held
from leakcb.model.gauges import HOST
from leakcb.model.sizes import format_bytes
from leakcb.oom import filling, repairs, shapes, step_repairs
from leakcb.oom.batches import Outsized
from leakcb.oom.diagnosis import MAIN_SHARE, NOTABLE_SHARE, Diagnosis
from leakcb.oom.failure_state import FailureState

# With its state at this share of the room, a model leaves none for a step at any batch size.
_FULL_SHARE = 0.9
# A few tensors of one shape are the cause from this share of the step. Saved by more layers, they are activations.
_LARGE_SHARE, _MOST_LAYERS = 0.5, 2
# A step is outsized from this many times the memory of those that fitted, if this many did.
_TIMES_THE_PEAK, _LEAST_STEPS = 2.0, 3
_NAMES = {
    shapes.ATTENTION: "an attention matrix",
    shapes.LOGITS: "the logits",
    shapes.PAIRWISE: "a matrix of all pairs",
}


def _model_state(failure: FailureState) -> Diagnosis | None:
    state, room = failure.state, failure.room
    at_update = failure.calls.in_optimizer and state.needed >= (1 - MAIN_SHARE) * room
    is_full = state.resting >= _FULL_SHARE * room or state.needed > room
    # A model that is still being built or loaded has nothing else beside it.
    loading = failure.calls.builds_model and state.resting >= (1 - MAIN_SHARE) * room
    if not failure.figures.total or not (at_update or is_full or loading):
        return None
    if state.optimizer:
        what, size = f"the parameters, gradients and optimizer state ({state.optimizer_name})", state.needed
    elif state.gradients:
        what, size = "the parameters and their gradients", state.needed
    else:
        what, size = "the parameters", state.parameters
    size = max(size, state.present + failure.figures.asked if at_update else 0)
    headline = f"{what} need {format_bytes(size)} or more at any batch size, and there is room for {format_bytes(room)}"
    fixes = repairs.for_state(state, room, failure.calls.framework, failure.memory)
    sizes: Counter[str] = Counter()
    for each in failure.held:
        if each.kind == tree.TENSORS and not each.trail.library:
            sizes[each.holder] += each.size
    for holder, beside in sizes.most_common(1):
        if size <= room < size + beside:  # The state would fit by itself, so the headline must say what else is there.
            headline += f", of which `{holder}` takes {format_bytes(beside)}"
            where = "on disk" if failure.memory == HOST else "on the host, with .cpu()"
            fixes = [*fixes[:1], f"Keep {holder.removesuffix(tree.EVERY)} {where}; frees {format_bytes(beside)}."]
    return Diagnosis("model_state", headline, fixes)


def _outsized_batch(failure: FailureState) -> Diagnosis | None:
    past = failure.past
    if past.batches is None or failure.step_size < MAIN_SHARE * failure.room:
        return None
    found, compared = past.batches.compare(failure.calls.all)
    if found:
        usual = f"the usual one is {found.usual}"
        usual += f", and the largest seen to fit {found.largest}" if found.largest != found.usual else ""
        headline = f"this batch is far larger than those that fitted; `{found.name}` is {found.shape}, {usual}"
        beside = "; ".join(f"`{each.name}` is {each.shape}, usually {each.usual}" for each in found.beside)
        return Diagnosis("outsized_batch", headline, step_repairs.for_batch(failure, found), (("Also", beside),))
    # Where no variable has the batch, the earlier steps' memory still shows the difference.
    resting = failure.figures.allocated + failure.figures.asked - failure.step_size
    trains = past.train_steps >= _LEAST_STEPS and past.phase == "train" and failure.calls.expects_backward
    if compared or not (trains and failure.input and failure.memory.is_device and past.peak):
        return None
    if failure.step_size < _TIMES_THE_PEAK * (past.peak - resting):
        return None
    headline = (
        f"this batch, of shape {failure.input}, needs far more than those that fitted in {format_bytes(past.peak)}"
    )
    return Diagnosis("outsized_batch", headline, step_repairs.for_batch(failure, Outsized("", failure.input, (), ())))


def _large_tensor(failure: FailureState) -> Diagnosis | None:
    large, alike, asked = failure.large, failure.like_large, failure.figures.asked
    if large is None:
        return None
    kind = failure.kind_of(large.shape)
    size = sum(each.size for each in alike) + (asked + failure.gone if 2 * asked >= large.size else 0)
    layers = {id(each.module.layer) for each in alike if each.module and each.kind == ACTIVATIONS}
    is_spread = kind != shapes.LOGITS and len(layers) > _MOST_LAYERS
    is_spread |= kind == shapes.OTHER and bool(failure.layers and failure.layers.to_come > size)
    is_spread |= kind == shapes.OTHER and sum(each.size for each in failure.keys_and_values) > size
    least = _LARGE_SHARE * failure.step_size if kind == shapes.OTHER else MAIN_SHARE * failure.room
    if is_spread or size < max(least, MAIN_SHARE * failure.room if failure.figures.total else 0):
        return None
    return Diagnosis("large_tensor", _describe(failure, large, kind), step_repairs.for_tensor(failure, large, kind))


def _describe(failure: FailureState, large: shapes.Large, kind: str) -> str:
    what = _NAMES.get(kind, "one tensor")
    if name := _users_name(failure, [*failure.like_large, *filter(None, [large.held])]):
        what += f" (like `{name}`)"
    elif failure.survey.running and kind != shapes.LOGITS:
        what += f" in {failure.survey.running.path}"
    shape = f", of shape {large.shape}{'' if large.exact else ' by its size'}," if large.shape else ""
    count = len(failure.like_large) + (2 * failure.figures.asked >= large.size)
    several = f", and the step needs {count} or more at once" if count > 1 else ""
    return f"{what}{shape} {'take' if kind == shapes.LOGITS else 'takes'} {format_bytes(large.size)}{several}"


def _users_name(failure: FailureState, among: list[Held]) -> str:
    return next((each.trail.path for each in among if each.trail.path and not each.trail.library), "")


def _activations(failure: FailureState) -> Diagnosis | None:
    if failure.step_size < MAIN_SHARE * failure.room or failure.activations < NOTABLE_SHARE * failure.room:
        return None
    layers, size = failure.layers, format_bytes(failure.activations)
    if total := filling.summed_loss(failure):
        headline = f"`{total}` sums the losses of several passes, and so keeps their graphs, {size}, for one backward"
        return Diagnosis(
            "activations", headline, [repairs.BACKWARD_FOR_EACH, *step_repairs.for_activations(failure)[:1]]
        )
    headline = f"the activations that backward needs take {size}"
    if layers and layers.total > 1:
        headline += f", mostly in {layers.path}"
        if layers.to_come:
            headline += f", with only {layers.ran} of its {layers.total} layers run"
    return Diagnosis("activations", headline, step_repairs.for_activations(failure))


def _inference(failure: FailureState) -> Diagnosis | None:
    """A forward pass that saves nothing for backward may still hold too much, in no single large tensor."""
    calls = failure.calls
    if not calls.forwards or calls.expects_backward or not failure.figures.total or failure.lost_more_than_temporaries:
        return None
    cache = sum(each.size for each in failure.keys_and_values)
    if max(cache, failure.step_size) < MAIN_SHARE * failure.room:
        return None
    batch = f" of a batch of shape {failure.input}" if failure.input else ""
    headline = f"the forward pass{batch} needs {format_bytes(max(cache, failure.step_size))} or more"
    if cached := 2 * cache + failure.cache_to_come >= failure.step_size:
        headline += f", with {format_bytes(cache)} in its cache of keys and values (past_key_values)"
    return Diagnosis("activations", headline, step_repairs.for_inference(failure, cached=cached))


def _large_variable(failure: FailureState) -> Diagnosis | None:
    """A tensor that the step uses but did not make, such as a whole data set."""
    held = next((each for each in failure.held if each.kind in (tree.TENSORS, tree.ARRAYS)), None)
    if held is None or held.size < 2 * MAIN_SHARE * failure.room or held.trail.weight > 1:
        return None
    headline = f"`{held.holder}`, of shape {held.shape}, takes {format_bytes(held.size)}"
    return Diagnosis("large_tensor", headline, [step_repairs.for_variable(failure, held.holder)])


TESTS = (_model_state, _outsized_batch, _large_tensor, _activations, _large_variable, _inference)
