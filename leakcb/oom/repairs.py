"""Advice that fits the cause and the framework. What is already in force, or could not help, is left out."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from leakcb.code import source
from leakcb.code.liveness import Need
from leakcb.heap import tree
from leakcb.heap.inventory import Held
from leakcb.model.findings import Finding
from leakcb.model.gauges import HOST, Memory
from leakcb.model.sizes import format_bytes
from leakcb.oom import attributes
from leakcb.oom.calls import LIGHTNING, PLAIN, TRANSFORMERS
from leakcb.oom.failure_state import FailureState, Pile
from leakcb.oom.model_state import ModelState

BACKWARD_FOR_EACH = "Call backward() on each part as soon as it is computed, as leakcb.chunked_backward does."
# A repair is offered if what remains takes at most this share of the room, since a step needs some too.
FITS = 0.9
MOST_FIXES = 2
_SHARDING = {
    PLAIN: "shard the model over several devices with FSDP",
    LIGHTNING: 'shard the model over several devices with Trainer(strategy="fsdp")',
    TRANSFORMERS: "shard the model over several devices with FSDP or DeepSpeed ZeRO",
}


def for_finding(failure: FailureState, finding: Finding, pile: Pile | None) -> list[str]:
    # Once memory has run out, it is no help to be told how to silence the warning.
    fixes = [re.sub(r"(?<=\.) [^.]*`ignore`\.", "", finding.fix)]
    is_same = pile and finding.holder and finding.holder.startswith(pile.holder.partition("[")[0])
    if pile and is_same and pile.has_graphs and not re.search("detach|item\\(|no_grad", finding.fix, re.IGNORECASE):
        return [*for_growth(failure, pile), *fixes]
    if pile and is_same and failure.memory.is_device and not pile.has_graphs and "cpu" not in finding.fix:
        fixes.append(_for_metric(failure, pile) or "Or move each to the host with .cpu() before it is stored.")
    return fixes


def _for_metric(failure: FailureState, pile: Pile) -> str:
    """A metric of torchmetrics stores its inputs itself, so the user has no line at which to move them."""
    owner = pile.example.trail.module
    options = vars(owner.module) if owner else {}
    if owner is None or "compute_on_cpu" not in options:
        return ""
    ways = ["thresholds=200, so that it keeps counts and not every score"] if "thresholds" in options else []
    ways += ["compute_on_cpu=True, to gather on the host"] if failure.memory != HOST else []
    return f"Give {owner.path} {'; or '.join(ways)}." if ways else ""


def for_growth(failure: FailureState, pile: Pile | None) -> list[str]:
    if pile is None:
        return ["No holder was traced in time; see whether the largest one gains something at every step."]
    name = pile.holder.removesuffix(tree.EVERY)
    if pile.has_graphs:
        return [f"Store .item() or .detach() of each value in {name}, so that its graph is freed."]
    elsewhere = "" if failure.memory == HOST else ", or move each with .cpu()"
    return [f"Clear {name} or bound it, as deque(maxlen=...) does; or keep less of each entry{elsewhere}."]


def for_results(failure: FailureState, pile: Pile) -> list[str]:
    framework, on_device = failure.calls.framework, failure.memory != HOST
    if failure.is_gathered_by_trainer(pile.example):
        if framework == LIGHTNING:
            return ["Pass return_predictions=False to predict(), and write each batch with a BasePredictionWriter."]
        fixes = []
        if failure.setting("preprocess_logits_for_metrics") is None:
            fixes.append("Give the Trainer preprocess_logits_for_metrics, to keep only what the metric needs (argmax).")
        if on_device and (every := failure.setting("eval_accumulation_steps")) != 1:
            fixes.append(f"{'Lower' if every else 'Set'} eval_accumulation_steps to 1, to gather on the host instead.")
        return fixes or ["Set batch_eval_metrics=True, to compute the metric batch by batch."]
    if fix := _for_metric(failure, pile):
        return [fix]
    return for_results_in(failure, pile.holder.removesuffix(tree.EVERY))


def for_results_in(failure: FailureState, name: str) -> list[str]:
    fixes = [f"Move each result to the host with .cpu() before it goes into {name}."] if failure.memory != HOST else []
    return [*fixes, "Reduce each batch to what you need (argmax, a running metric), or write it to disk as it comes."]


def for_outside(failure: FailureState) -> list[str]:
    figures, kind = failure.figures, failure.memory.kind
    if kind not in ("cuda", "xpu"):
        return ["End the other processes that hold the memory (top lists them), or ask for more of it."]
    tool, variable = ("nvidia-smi", "CUDA_VISIBLE_DEVICES") if kind == "cuda" else ("xpu-smi", "ZE_AFFINITY_MASK")
    others = f"Find the other process with {tool} and end it, or pick a free device with {variable}."
    own = "See which library in this process allocates on the device (JAX, TensorFlow, CuPy, FAISS), and limit it."
    if figures.others is None:
        return [others, f"If {tool} shows no other: {own[0].lower()}{own[1:]}"]
    return [others if figures.others >= figures.outside / 2 else own]


def variable_of(held: Held) -> str:
    """What the user would delete: an idle variable, or the attribute that nothing reads."""
    return held.trail.root.name if held.trail.root.tag.idle else _attribute_path(held)


def _attribute_path(held: Held) -> str:
    trail = held.trail
    before, found, _ = trail.path.rpartition(f".{trail.attribute}")
    return before + found or trail.path


def for_unused(failure: FailureState, unused: Sequence[Held], names: Sequence[str]) -> list[str]:
    first = next(each for each in unused if variable_of(each) == names[0])
    tag, listed = first.trail.root.tag, ", ".join(names)
    frees = f"frees {format_bytes(sum(each.size for each in unused if variable_of(each) in names))}"
    elsewhere = "on disk" if failure.memory == HOST else "on the host, with .cpu(),"
    until_needed = f"Keep {{}} {elsewhere} until it is needed; {frees}."
    if not tag.idle and attributes.need(first.trail.attribute, failure.calls) is Need.LATER:
        return [until_needed.format(listed)]
    if not tag.idle:
        return [f"del {listed} once it has served, or keep it {elsewhere.rstrip(',')}; {frees}."]
    # Whatever else shares the memory must go too, as an old model's optimizer must.
    sharing = [root.name for root in failure.survey.sharing(first.trail.root) if root.name not in names]
    listed = ", ".join([*names, *sharing])
    stopped = failure.calls.stopped(tag.call)
    where = "" if tag.call.code.co_name.startswith("<") else f" in {tag.call.code.co_name}()"
    if tag.need is Need.LATER and not stopped.is_bound_in_loop(tag.name):
        # An object of the user's own class has no cpu(), so its attribute is named.
        is_plain = first.trail.attribute and not first.trail.module and listed == tag.name
        return [until_needed.format(_attribute_path(first) if is_plain else listed)]
    if stopped.is_bound_in_loop(tag.name) and not stopped.is_from_this_round(tag.name):
        return [f"del {listed} at the end of each round of the loop{where}, as the old value outlives it; {frees}."]
    fixes = [f"del {listed}{where} before line {tag.call.line}; {frees}."]
    origin = stopped.origin(tag.name)
    calls = [each for each in ast.walk(origin) if isinstance(each, ast.Call)] if origin else []
    if failure.memory != HOST and any(source.identifier(each.func) == "load" for each in calls):
        fixes.append('Load it with map_location="cpu".')
    return fixes


def for_graph(failure: FailureState, size: int) -> list[str]:
    frees = f"frees {format_bytes(size)}"
    if failure.calls.framework != PLAIN and failure.calls.in_evaluation:
        return [f"The Trainer turned autograd off, and your code turned it on again; use torch.no_grad(); {frees}."]
    hint = " eval() alone does not turn autograd off." if failure.calls.in_eval_mode else ""
    return [f"Run it inside `with torch.no_grad():` or torch.inference_mode(); {frees}.{hint}"]


def untrained_module(failure: FailureState, saved: Sequence[Held]) -> str:
    """The outermost module around most of these that has no trained parameter, short of a repeated layer.

    Freezing an inner one would free nothing, since its input would still ask for a gradient.
    """
    largest = max(saved, key=lambda each: each.size).module
    assert largest is not None
    weights = (each for each in failure.inventory.held.values() if id(each.tensor) in failure.graphs.trained)
    trained = {entry for each in weights if each.module for entry in each.module.lineage()}
    total, name = sum(each.size for each in saved), largest.lineage()[0].path
    for entry in largest.lineage():
        inside = sum(each.size for each in saved if each.module and entry in each.module.lineage())
        is_list = tree.class_name(entry.module) in ("ModuleList", "ModuleDict")
        if tree.EVERY in entry.path or is_list or inside < FITS * total:
            break
        name = entry.path
        if entry not in trained:
            break
    return name


def for_state(state: ModelState, room: int, framework: str, memory: Memory, *, scratch: bool = True) -> list[str]:
    """`scratch` is whether the update is where the memory runs out."""
    fixes, budget = [], FITS * room
    if scratch and state.scratch and state.resting <= budget:
        option = "fused=True" if state.can_fuse else "foreach=False"
        option = 'optim="adamw_torch_fused"' if framework == TRANSFORMERS and state.can_fuse else option
        fixes.append(f"Pass {option} for the optimizer; saves {format_bytes(state.scratch)} in its step.")
    if state.optimizer and state.optimizer_name != "Adafactor" and state.parameters + state.gradients <= budget:
        lighter = 'optim="adafactor"' if framework == TRANSFORMERS else "torch.optim.Adafactor"
        fixes.append(
            f"Use a lighter optimizer, {lighter}; saves about {format_bytes(state.optimizer + state.scratch)}."
        )
    shard = "use more devices" if state.sharded else _SHARDING[framework]
    shard = f", or {shard}" if memory != HOST else ""
    if state.gradients and state.parameters <= budget:
        each = format_bytes((state.needed - state.parameters) / 2)
        fixes.append(f"Train fewer weights (freeze layers, or LoRA; freezing half saves {each}){shard}.")
    if state.in_float32 and state.resting / 2 <= budget:
        fixes.append(f"Keep the weights in bfloat16; saves {format_bytes(state.needed / 2)} or more.")
    if not state.gradients or state.parameters > budget:
        spread = "" if memory == HOST else shard if state.gradients else ', or spread it with device_map="auto"'
        fixes.append(f"Quantize the model to 8 or 4 bits{spread}.")
    return fixes[:MOST_FIXES]
