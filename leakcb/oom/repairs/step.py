"""Advice for a step that is too large: how to split it, shrink it, or save less for backward."""

from __future__ import annotations

import math
from dataclasses import replace

from leakcb.heap import tree
from leakcb.oom import shapes
from leakcb.oom.failure_state import FailureState, Layers
from leakcb.oom.repairs import FITTING_SHARE, MOST_REPAIRS
from leakcb.oom.repairs.settings import SETTINGS
from leakcb.oom.repairs.wording import Fix, Repair
from leakcb.oom.shapes import Shape
from leakcb.oom.sums import size_of, sizes_by

# Backward, the loss and the allocator's rounding add to what forward was seen to take.
_BATCH_MARGIN = 0.7
# At its peak a step holds about this many of its largest tensor: the tensor, a function of it, and two gradients.
_COPIES_AT_PEAK = 4
# Attention matrices are worth a repair of their own from this share of the activations.
_ATTENTION_SHARE = 0.3
# Only the shapes of the largest activations are tested for being attention matrices.
_MOST_SHAPES = 4
_APPLY = "leakcb.chunked_apply"
_BACKWARD = "leakcb.chunked_backward"


def for_batch(shape: Shape, fitted: Shape = ()) -> list[Repair]:
    """`fitted` is the shape of the largest batch that was seen to fit, if any was."""
    caps = tuple(was for now, was in zip(shape[1:], fitted[1:], strict=False) if now > was)
    if len(caps) > 1:
        repair = Repair(Fix.CAP_SIDES, cap=caps)
    elif caps:
        repair = Repair(Fix.CAP_LENGTH, cap=caps)
    elif fitted:
        return [Repair(Fix.CAP_ROWS, cap=fitted[:1])]
    else:
        repair = Repair(Fix.CAP_SIZE)
    return [repair, Repair(Fix.BUCKET)] if shape[0] > 1 else [repair]


def for_tensor(failure: FailureState, large: shapes.Large, kind: str) -> list[Repair]:
    calls = failure.calls
    trains = calls.expects_backward is not False
    alive = len(failure.like_large)
    copies = max(_COPIES_AT_PEAK, alive + 2)
    whole = failure.step_size + (copies - alive - 1) * large.size
    spare = failure.room - failure.beside_step
    parts = 0
    if spare > 0 and failure.figures.total:
        parts = math.ceil(max(whole, copies * large.size) / spare)
    smaller_batch = _smaller_batch(failure, whole)

    if kind == shapes.ATTENTION:
        repair = Repair(_fused_attention(failure), saves=max(1, failure.large_count) * large.size)
    elif kind == shapes.LOGITS and trains:
        fused = Repair(Fix.FUSED_LOSS, setting=SETTINGS[calls.framework].fused_loss)
        repair = Repair(Fix.CHUNK_LOSS, parts=parts, alternative=None if failure.setting("use_liger_kernel") else fused)
    elif calls.in_evaluation and smaller_batch:
        return smaller_batch  # A Trainer's pass is split by its batch size.
    elif calls.chunked:
        return [Repair(Fix.SMALLER_CHUNKS)]
    elif kind == shapes.PAIRWISE:
        fix = Fix.CHUNK_BROADCAST_ROWS if len(large.shape) > 2 else Fix.CHUNK_ROWS
        return [Repair(fix, _BACKWARD if failure.activations else _APPLY, parts=parts)]
    elif failure.batch_size == 1:
        repair = Repair(Fix.CHUNK_SAMPLE, parts=parts)
    elif 0 < failure.batch_size < parts:
        return [Repair(Fix.BATCH_OF_ONE)]
    elif failure.input or failure.activations:
        repair = Repair(Fix.CHUNK_BATCH, _BACKWARD if trains and failure.activations else _APPLY, parts=parts)
    else:
        repair = Repair(Fix.CHUNK_TENSOR, parts=parts)
    return [repair, *smaller_batch]


def for_activations(failure: FailureState) -> list[Repair]:
    layers, saved = failure.layers, failure.saved
    whole = failure.step_size + (layers.to_come if layers else 0)
    repairs = []
    by_shape = list(sizes_by(saved, lambda each: each.shape).items())[:_MOST_SHAPES]
    matrices = sum(size for shape, size in by_shape if failure.kind_of(shape) == shapes.ATTENTION)
    if matrices >= _ATTENTION_SHARE * failure.activations:
        repairs.append(Repair(_fused_attention(failure), saves=whole * matrices / failure.step_size))
    if layers and not failure.graphs.checkpointed and not failure.calls.passes("torch.utils.checkpoint"):
        repairs += _checkpoint_layers(failure, layers) or _checkpoint_parts(failure)
    if smaller_batch := _smaller_batch(failure, whole):
        repairs = repairs[: MOST_REPAIRS - 1] + smaller_batch
    if 2 * size_of(each for each in saved if each.item_size >= 4) > size_of(saved):
        setting = SETTINGS[failure.calls.framework].mixed_precision
        repairs.append(Repair(Fix.MIXED_PRECISION, saves=whole / 2, setting=setting))
    return repairs[:MOST_REPAIRS] or [Repair(Fix.SAVE_ON_HOST)]


def for_inference(failure: FailureState, *, cached: bool) -> list[Repair]:
    """For a forward pass without autograd. `cached` is whether keys and values of earlier tokens take most of it."""
    repairs = _smaller_batch(failure, failure.step_size + failure.cache_to_come)
    if cached:
        generates = failure.calls.passes("transformers.generation")
        repairs.append(Repair(Fix.FEWER_TOKENS if generates else Fix.NO_CACHE))
    return repairs or [Repair(Fix.SMALLER_INPUT)]


def _checkpoint_layers(failure: FailureState, layers: Layers) -> list[Repair]:
    """For a model whose like layers save most of the activations."""
    size = layers.size + layers.to_come
    if layers.total == 1 or 2 * size < failure.activations:
        return []
    module = next(each.module for each in failure.held if each.holder == layers.path and each.module)
    container = module.layer.parent
    saves = size * (1 - 1 / layers.total)
    if any(hasattr(type(each.module), "gradient_checkpointing_enable") for each in module.lineage()):
        setting = SETTINGS[failure.calls.framework].checkpointing
    elif container and tree.class_name(container.module) == "Sequential":
        segments = math.ceil(math.sqrt(layers.total))
        setting = f"checkpoint_sequential({container.path}, {segments}, x, use_reentrant=False)"
    else:
        return [Repair(Fix.CHECKPOINT_LAYERS, layers.path, saves)]
    return [Repair(Fix.CHECKPOINT_BY_SETTING, layers.path, saves, setting)]


def _checkpoint_parts(failure: FailureState) -> list[Repair]:
    """For a model whose parts are not alike, such as a U-Net."""
    by_part = sizes_by(failure.saved, lambda each: each.module and each.module.lineage()[:2][-1])
    sizes: dict[str, int] = {}
    for part, size in by_part.items():
        # The whole model is no part, and a single layer has nothing inside it to recompute.
        if part and part.parent and vars(part.module).get("_modules"):
            sizes[part.path] = sizes.get(part.path, 0) + size
    names = sorted(sizes, key=lambda name: -sizes[name])
    if not names or (len(names) == 1 and sizes[names[0]] > FITTING_SHARE * by_part.total()):
        return []
    return [Repair(Fix.CHECKPOINT_PARTS, ", ".join(names[:3]))]


def _fused_attention(failure: FailureState) -> Fix:
    variables = failure.inventory.reader.variables
    configs = (variables(vars(each.module).get("config")) for each in failure.inventory.modules.values())
    chosen = {each["_attn_implementation_internal"] for each in configs if "_attn_implementation_internal" in each}
    line = failure.calls.location.source if failure.calls.location else ""
    running = failure.survey.running
    in_transformers = running and type(running.module).__module__.startswith("transformers.")
    if "scaled_dot_product_attention(" in line or (in_transformers and chosen == {"sdpa"}):
        return Fix.FLASH_KERNEL
    if chosen & {"eager", None}:
        return Fix.FUSED_ATTENTION_ON_LOAD
    if failure.calls.passes("torch.nn.functional", "multi_head_attention_forward"):
        return Fix.NO_ATTENTION_WEIGHTS
    return Fix.FUSED_ATTENTION


def _smaller_batch(failure: FailureState, whole: int) -> list[Repair]:
    """`whole` is what the step would take in all, at this batch size."""
    size, calls = failure.batch_size, failure.calls
    state_to_come = failure.state.resting - failure.state.present
    room = failure.room - failure.beside_step - state_to_come
    if size <= 1 or not failure.figures.total or room < whole / size:
        return []
    fitting = int(_BATCH_MARGIN * size * room / whole)
    fitting -= fitting % 10 ** max(0, len(str(fitting)) - 2)  # It is an estimate, so two digits are enough.
    fitting = max(1, min(size // 2, fitting))

    settings = SETTINGS[calls.framework]
    repair = Repair(Fix.SMALLER_BATCH, batch=fitting, old_batch=size)
    if calls.expects_backward is False:
        return [replace(repair, batch_option=settings.eval_batch_size if calls.in_evaluation else "")]
    parts = math.ceil(size / fitting)
    if not settings.accumulation:
        return [replace(repair, fix=Fix.SMALLER_BATCH_BY_HAND, parts=parts)]
    parts *= failure.setting(settings.accumulation) or 1
    repair = replace(repair, batch_option=settings.train_batch_size, setting=settings.accumulation)
    return [replace(repair, fix=Fix.SMALLER_BATCH_BY_TRAINER, parts=parts)]
