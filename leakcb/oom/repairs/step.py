"""Advice for a step that is too large: how to split it, shrink it, or save less for backward."""

from __future__ import annotations

import math
from dataclasses import replace

from leakcb.oom import shapes
from leakcb.oom.budget import Cut, StepBudget, StepChange
from leakcb.oom.failure_state import FailureState
from leakcb.oom.repairs import layers
from leakcb.oom.repairs.wording import Fix, Note, Repair
from leakcb.oom.shapes import Shape
from leakcb.oom.sums import size_of, sizes_by

# A chunk of a large tensor is to take this part of the room that the weights leave, since a step holds several.
_CHUNK_PART = 32
# Attention matrices are worth a repair of their own from this share of the activations.
_ATTENTION_SHARE = 0.3
# Only the shapes of the largest activations are tested for being attention matrices.
_MOST_SHAPES = 4
# A loss may compare each row with up to this many others for each row, as with a positive and some negatives.
_MOST_COLUMNS = 8
_FIRST, _LATER, _ANY = range(1), range(1, 8), range(8)
_APPLY = "leakcb.chunked_apply"
_BACKWARD = "leakcb.chunked_backward"


def for_any_step(failure: FailureState) -> list[Repair]:
    """All that may help a step which has been replayed, whatever the error's cause."""
    assert failure.budget
    repairs = for_activations(failure)
    trace = failure.budget.trace()
    number, size = max(trace.requests, key=lambda each: each[1] * (each[0] not in trace.gradients))
    largest = shapes.Large(trace.shapes[number], size)
    if (kind := failure.kind_of(largest.shape)) in (shapes.LOGITS, shapes.ATTENTION):
        repairs += for_tensor(failure, largest, kind)
    is_text = len(failure.input) == 2 and failure.calls.passes("transformers")
    return repairs + (for_batch(failure, failure.input, (failure.input[0], 0))[:1] if is_text else [])


def for_batch(failure: FailureState, shape: Shape, fitted: Shape = ()) -> list[Repair]:
    """`fitted` is the shape of the largest batch that was seen to fit, if any was."""
    grown = [(now, was) for now, was in zip(shape[1:], fitted[1:], strict=False) if now > was]
    if grown:
        lengths, caps = zip(*grown, strict=True)
        repair = Repair(Fix.CAP_SIDES if len(caps) > 1 else Fix.CAP_LENGTH, cap=caps if all(caps) else ())
        repair = replace(repair, change=StepChange(cut=Cut(lengths, _LATER, max(lengths))))
    elif fitted:
        return [Repair(Fix.CAP_ROWS, cap=fitted[:1])]
    else:
        repair = Repair(Fix.CAP_SIZE)
    return [repair, Repair(Fix.BUCKET)] if shape[0] > 1 else [repair]


def for_tensor(failure: FailureState, large: shapes.Large, kind: str) -> list[Repair]:
    calls = failure.calls
    trains = calls.expects_backward is not False
    smaller = smaller_batch(failure)
    parts = 0
    change = None
    if failure.budget:
        parts = 2 ** max(1, math.ceil(math.log2(_CHUNK_PART * large.size / failure.spare)))
        change = StepChange(divided=((large.shape[-1 if kind == shapes.LOGITS else -2 :], parts),))

    if failure.is_graph or (calls.in_evaluation and smaller and kind != shapes.ATTENTION):
        return smaller  # A Trainer's pass is split by its batch size.
    if kind == shapes.ATTENTION:
        return layers.fused_attention(failure, large.shape) + smaller
    if kind == shapes.LOGITS and trains:
        fused = Repair(Fix.FUSED_LOSS, setting=failure.settings.fused_loss) if failure.settings.fused_loss else None
        return [*smaller, Repair(Fix.CHUNK_LOSS, parts=parts, alternative=fused, change=change)]
    if calls.chunked:
        return [Repair(Fix.SMALLER_CHUNKS)]
    if kind == shapes.PAIRWISE:
        fix = Fix.CHUNK_BROADCAST_ROWS if len(large.shape) > 2 else Fix.CHUNK_ROWS
        return [Repair(fix, _BACKWARD if failure.activations else _APPLY, parts=parts, change=change)]
    if failure.input or failure.activations:
        return [*smaller, Repair(Fix.CHUNK_SAMPLE)]
    return [Repair(Fix.CHUNK_TENSOR)]


def for_activations(failure: FailureState) -> list[Repair]:
    saved = failure.saved
    repairs = []
    by_shape = list(sizes_by(saved, lambda each: each.shape).items())[:_MOST_SHAPES]
    matrices = {shape: size for shape, size in by_shape if failure.kind_of(shape) == shapes.ATTENTION}
    if matrices and sum(matrices.values()) >= _ATTENTION_SHARE * failure.activations:
        repairs += layers.fused_attention(failure, next(iter(matrices)))
    repairs += layers.checkpointing(failure) + smaller_batch(failure)
    if 2 * size_of(each for each in saved if each.item_size >= 4) > size_of(saved) and failure.state.in_float32:
        repairs.append(
            Repair(Fix.MIXED_PRECISION, setting=failure.settings.mixed_precision, change=StepChange(autocast=True))
        )
    return repairs or [Repair(Fix.SAVE_ON_HOST)]


def for_inference(failure: FailureState, *, cached: bool) -> list[Repair]:
    """For a forward pass without autograd. `cached` is whether keys and values of earlier tokens take most of it."""
    repairs = smaller_batch(failure)
    generation = failure.calls.generation
    if cached and not generation:
        repairs.insert(0, Repair(Fix.NO_CACHE))
    elif cached and failure.memory.kind == "cuda":
        repairs.append(Repair(Fix.OFFLOAD_CACHE))
    return repairs or [Repair(Fix.SMALLER_INPUT)]


def smaller_batch(failure: FailureState) -> list[Repair]:
    """It is given in the user's own unit, of which each may be several rows, as a pair of answers is."""
    calls, settings = failure.calls, failure.settings
    rows = failure.input[0] if failure.input else 0
    if failure.is_graph:
        batch = failure.budget.step.shapes.values() if failure.budget else ()
        edges = [shape[1] for shape in batch if len(shape) == 2 and shape[0] == 2]
        return [Repair(Fix.SAMPLE_GRAPH, change=StepChange(cut=Cut((rows, edges[0]), _ANY, rows)) if edges else None)]

    size, option = rows, settings.batch_size
    if calls.generation:
        size = vars(calls.generation["generation_config"]).get("num_return_sequences") or 1
        option = "num_return_sequences" if size > 1 else ""
        size = size if option else len(calls.generation["inputs_tensor"])
    elif option:
        size = 1 if failure.finder_gave_up else failure.survey.setting(option)
    if size <= 1 and (size or not calls.in_replica):
        return []
    trains = calls.expects_backward is not False
    is_scalable = rows and size and rows % size == 0 and (option or not failure.may_be_time_first)
    change = StepChange(cut=Cut((rows,), _FIRST, size), accumulates=trains) if is_scalable else None
    repair = Repair(Fix.SMALLER_BATCH, old_batch=size, batch_option=option, change=change)
    if not trains:
        return [replace(repair, fix=Fix.SMALLER_BATCH_IN_TURNS) if calls.generation else repair]
    if not settings.accumulation:
        return [replace(repair, fix=Fix.SMALLER_BATCH_BY_HAND)]
    accumulated = failure.survey.setting(settings.accumulation) or 1
    return [replace(repair, fix=Fix.SMALLER_BATCH_BY_TRAINER, setting=settings.accumulation, accumulated=accumulated)]


def with_figures(repair: Repair, change: StepChange, budget: StepBudget) -> Repair:
    """Fill in the size that was found to fit."""
    cut = change.cut
    if not (cut and repair.change and repair.change.cut):
        return repair
    if not repair.old_batch:
        return replace(repair, cap=tuple(map(cut.shorten, cut.lengths)))
    repair = replace(repair, batch=cut.part, parts=math.ceil(cut.whole / cut.part))
    if repair.fix is Fix.SMALLER_BATCH_BY_TRAINER:
        samples = cut.whole * repair.accumulated
        repair = replace(repair, parts=max(1, round(samples / cut.part)))
        if repair.parts * cut.part != samples:
            repair = replace(repair, note=Note.OTHER_UPDATE)
        if repair.parts == repair.accumulated:
            repair = replace(repair, fix=Fix.SMALLER_BATCH)
    trace = budget.trace()
    compares_rows = any((cut.whole, times * cut.whole) in trace.products for times in range(1, _MOST_COLUMNS))
    if change.accumulates and (compares_rows or trace.normalizes_batch):
        return replace(repair, note=Note.COMPARES_ROWS if compares_rows else Note.BATCH_NORM)
    return repair
