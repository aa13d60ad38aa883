"""Advice for a step that is too large: how to split it, shrink it, or save less for backward."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from leakcb.heap import tree
from leakcb.heap.inventory import ACTIVATIONS, Held
from leakcb.model.gauges import HOST
from leakcb.model.sizes import format_bytes
from leakcb.oom import shapes
from leakcb.oom.batches import Outsized
from leakcb.oom.calls import LIGHTNING, TRANSFORMERS
from leakcb.oom.failure_state import FailureState
from leakcb.oom.repairs import FITS, MOST_FIXES

# Backward, the loss and the allocator's rounding add to what forward was seen to take.
_BATCH_MARGIN = 0.7
# At its peak a step holds about this many of its largest tensor: the tensor, a function of it, and two gradients.
_COPIES_AT_PEAK = 4
# Attention matrices are worth a repair of their own from this share of the activations.
_ATTENTION_SHARE = 0.3
_CHECKPOINT = "torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)"


def for_batch(failure: FailureState, batch: Outsized) -> list[str]:
    grown = [index for index, (now, was) in enumerate(zip(batch.shape, batch.largest, strict=False)) if now > was]
    if grown == [0]:
        return [f"Put a cap of {batch.largest[0]:,} on the rows of a batch, and split a larger one into parts."]
    caps = [f"{batch.largest[index]:,}" for index in grown if index]
    if len(caps) > 1:
        fixes = [f"Resize or crop the samples to a cap of {' x '.join(caps)}."]
    elif caps:
        fixes = [
            f"Truncate the samples to a cap of {caps[0]}, which has fitted (for text, truncation with max_length)."
        ]
    else:
        fixes = ["Put a cap on the size of a batch: truncate or crop large samples, or split the batch into parts."]
    if batch.shape[0] > 1:
        fixes.append("Or bucket the samples by size, with fewer of the large ones in a batch.")
    return fixes


def for_tensor(failure: FailureState, large: shapes.Large, kind: str) -> list[str]:
    trains, size = failure.calls.expects_backward is not False, format_bytes(large.size)
    spare = failure.room - failure.figures.allocated - failure.figures.asked + failure.step_size
    copies = max(_COPIES_AT_PEAK, len(failure.like_large) + 2)
    whole = failure.step_size + (copies - len(failure.like_large) - 1) * large.size
    parts = math.ceil(max(whole, copies * large.size) / spare) if spare > 0 and failure.figures.total else 0
    into = f" in {max(2, parts)} or more chunks" if parts else " in chunks"
    if kind == shapes.ATTENTION:
        fixes = [f"{_fused_attention(failure)}, which never makes the matrix; saves {size} for each copy."]
    elif kind == shapes.LOGITS and trains:
        fused = "use_liger_kernel=True" if failure.calls.framework == TRANSFORMERS else "Liger, Cut Cross-Entropy"
        fused = "" if failure.setting("use_liger_kernel") else f", or use a fused loss ({fused})"
        fixes = [f"Compute the head and the loss{into} with leakcb.chunked_backward{fused}; saves most of it."]
    elif failure.calls.in_evaluation and (smaller := _smaller_batch(failure, whole)):
        return smaller  # A Trainer's pass is split by its batch size.
    elif failure.calls.chunked:
        return ["Lower chunk_size."]
    elif kind == shapes.PAIRWISE:
        tool = "leakcb.chunked_backward" if failure.activations else "leakcb.chunked_apply"
        cheaper = " torch.cdist or a matrix product needs no third dimension." if len(large.shape) > 2 else ""
        return [f"Compute it{into} of rows, reducing each before the next ({tool}).{cheaper}"]
    elif failure.batch_size == 1:
        fixes = [f"Compute it{into} along its longest dimension (leakcb.chunked_apply), or use a smaller input."]
    elif failure.batch_size and parts > failure.batch_size:
        return [
            "Use a smaller batch, of 1; if that is not enough, compute it in tiles or chunks (leakcb.chunked_apply)."
        ]
    elif failure.input or failure.activations:
        tool = "leakcb.chunked_backward" if trains and failure.activations else "leakcb.chunked_apply"
        fixes = [f"Run the batch{into}, as {tool} does."]
    else:
        fixes = [f"Make and use it{into} (leakcb.chunked_apply), so that it is never whole."]
    return [*fixes, *_smaller_batch(failure, whole)][:MOST_FIXES]


def for_activations(failure: FailureState) -> list[str]:
    layers, fixes = failure.layers, []
    saved = [each for each in failure.held if each.kind == ACTIVATIONS]
    whole = failure.step_size + (layers.to_come if layers else 0)
    kinds = {shape: failure.kind_of(shape) for shape in list(dict.fromkeys(each.shape for each in saved))[:4]}
    matrices = sum(each.size for each in saved if kinds.get(each.shape) == shapes.ATTENTION)
    if matrices >= _ATTENTION_SHARE * failure.activations:
        share = format_bytes(whole * matrices / failure.step_size)
        fixes.append(f"{_fused_attention(failure)}, which keeps no attention matrix; saves about {share}.")
    in_force = failure.graphs.checkpointed or failure.calls.passes("torch.utils.checkpoint")
    if layers and not in_force:
        are_most = layers.total > 1 and 2 * (layers.size + layers.to_come) >= failure.activations
        fixes += [_checkpointing(failure)] if are_most else _checkpointing_parts(saved)
    batch = _smaller_batch(failure, whole)
    fixes = [*fixes[: MOST_FIXES - len(batch)], *batch]
    if len(fixes) < MOST_FIXES and 2 * sum(each.size for each in saved if each.item_size >= 4) > sum(
        e.size for e in saved
    ):
        how = {LIGHTNING: 'Trainer(precision="bf16-mixed")', TRANSFORMERS: "bf16=True"}
        option = how.get(failure.calls.framework, "torch.autocast with bfloat16")
        fixes.append(f"Use mixed precision, {option}; saves up to {format_bytes(whole / 2)}.")
    return fixes or ["Use shorter or smaller inputs, or keep the saved tensors on the host with save_on_cpu()."]


def for_inference(failure: FailureState, *, cached: bool) -> list[str]:
    """For a forward pass without autograd. `cached` is whether keys and values of earlier tokens take most of it."""
    fixes = _smaller_batch(failure, failure.step_size + failure.cache_to_come)
    if cached and failure.calls.passes("transformers.generation"):
        fixes.append('Lower max_new_tokens, or pass cache_implementation="offloaded" to generate().')
    elif cached:
        fixes.append("Pass use_cache=False, unless a later call goes on from this one.")
    return fixes or ["Use a smaller input, or compute it in parts (leakcb.chunked_apply)."]


def for_variable(failure: FailureState, name: str) -> str:
    if failure.memory == HOST:
        return f"Keep {name} in a memory-mapped file, and read one batch at a time."
    return f"Keep {name} on the host, and move one batch or chunk at a time to the device."


def _checkpointing(failure: FailureState) -> str:
    layers = failure.layers
    assert layers is not None
    saved = next(each.module for each in failure.held if each.holder == layers.path and each.module)
    how = _CHECKPOINT
    if any(hasattr(type(each.module), "gradient_checkpointing_enable") for each in saved.lineage()):
        is_trainer = failure.calls.framework == TRANSFORMERS
        how = "gradient_checkpointing=True" if is_trainer else "gradient_checkpointing_enable() on the model"
    elif saved.layer.parent and tree.class_name(saved.layer.parent.module) == "Sequential":
        segments = math.ceil(math.sqrt(layers.total))
        how = f"checkpoint_sequential({saved.layer.parent.path}, {segments}, x, use_reentrant=False)"
    most = format_bytes((layers.size + layers.to_come) * (1 - 1 / layers.total))
    return f"Use activation checkpointing on {layers.path}, with {how}; saves up to {most}."


def _checkpointing_parts(saved: Sequence[Held]) -> list[str]:
    """For a model whose parts are not alike, such as a U-Net."""
    sizes: Counter[str] = Counter()
    for each in saved:
        part = each.module.lineage()[1:2] if each.module else []
        if part and vars(part[0].module).get("_modules"):  # A single layer has nothing inside it to recompute.
            sizes[part[0].path] += each.size
    if not sizes or (len(sizes) == 1 and sizes.total() > FITS * sum(each.size for each in saved)):
        return []
    names = ", ".join(name for name, _ in sizes.most_common(3))
    return [f"Use activation checkpointing on each part of the model ({names}), with {_CHECKPOINT}."]


def _fused_attention(failure: FailureState) -> str:
    variables = failure.inventory.reader.variables
    configs = (variables(vars(each.module).get("config")) for each in failure.inventory.modules.values())
    chosen = {each["_attn_implementation_internal"] for each in configs if "_attn_implementation_internal" in each}
    line = failure.calls.location.source if failure.calls.location else ""
    running = failure.survey.running
    in_library = running and type(running.module).__module__.startswith("transformers.")
    if "scaled_dot_product_attention(" in line or (in_library and chosen == {"sdpa"}):
        return "torch fell back to its plain attention kernel; use bfloat16 and no dense mask, to get the flash kernel"
    if chosen & {"eager", None}:
        return 'Load the model with attn_implementation="sdpa" (scaled_dot_product_attention)'
    if failure.calls.passes("torch.nn.functional", "multi_head_attention_forward"):
        return "Pass need_weights=False, so that torch uses scaled_dot_product_attention"
    return "Use torch.nn.functional.scaled_dot_product_attention"


def _smaller_batch(failure: FailureState, whole: int) -> list[str]:
    """`whole` is what the step would take in all, at this batch size."""
    size, state, calls = failure.batch_size, failure.state, failure.calls
    fixed = failure.figures.allocated + failure.figures.asked - failure.step_size + state.resting - state.present
    if not size or size == 1 or not failure.figures.total or failure.room - fixed < whole / size:
        return []
    fitting = int(_BATCH_MARGIN * size * (failure.room - fixed) / whole)
    fitting -= fitting % 10 ** max(0, len(str(fitting)) - 2)  # It is an estimate, so two digits are enough.
    fitting = max(1, min(size // 2, fitting))
    text = f"Use a smaller batch, about {fitting:,} instead of {size:,}"
    if calls.expects_backward is False:
        is_trainers = calls.framework == TRANSFORMERS and calls.in_evaluation
        return [f"{text} (per_device_eval_batch_size)." if is_trainers else f"{text}."]
    option = {LIGHTNING: "accumulate_grad_batches", TRANSFORMERS: "gradient_accumulation_steps"}.get(calls.framework)
    times = math.ceil(size / fitting)
    if option is None:
        return [f"{text}, and accumulate the gradients of {times} (leakcb.chunked_backward does both)."]
    text += " (per_device_train_batch_size)" if calls.framework == TRANSFORMERS else ""
    return [f"{text}, with {option}={times * (failure.setting(option) or 1)}."]
