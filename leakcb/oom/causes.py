"""Decides why memory ran out. The causes are tried in order: one that names a fault comes before one of mere size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from leakcb.code.liveness import Need
from leakcb.heap import tree
from leakcb.leaks import wording
from leakcb.model.gauges import HOST, SHARED_MEMORY
from leakcb.model.sizes import GIB, format_bytes
from leakcb.oom import attributes, filling, repairs, shapes, size_causes
from leakcb.oom.diagnosis import LEAST_SHARE, MAIN_SHARE, NOTABLE_SHARE, Diagnosis
from leakcb.oom.failure_state import FailureState, Pile
from leakcb.probes import limits
from leakcb.probes.devices.base import STEADY_SHAPES

# A device's context and libraries take up to this much in any process.
_CONTEXT = GIB
# With this much free in /dev/shm after the error, a worker's batches are not the likeliest reason for it.
_AMPLE_SHARED_MEMORY = 8 * GIB


def diagnose(failure: FailureState) -> Diagnosis:
    tests: tuple[Callable[[FailureState], Diagnosis | None], ...] = (
        *(_graph_cache, _growth, _shared_memory, _outside_torch, _gathered, _comprehension),
        *(_fragmentation, _unused, _needless_graph, *size_causes.TESTS),
    )
    # With no size in the error and no tensor in the memory, there is nothing to weigh.
    found = (diagnosis for test in (tests if failure.room else tests[:3]) if (diagnosis := test(failure)))
    return next(found, Diagnosis("unknown", "the cause is not clear from what is left of the step", []))


def _graph_cache(failure: FailureState) -> Diagnosis | None:
    if (size := failure.figures.driver) <= failure.figures.allocated:
        return None
    why, fix = wording.MPS_GRAPH_CACHE.why, wording.MPS_GRAPH_CACHE.fix
    headline = f"the driver holds {format_bytes(size)} that is in no tensor"
    return Diagnosis("outside_torch", headline, [fix], (("Why", why),), grew=True)


def _shared_memory(failure: FailureState) -> Diagnosis | None:
    if failure.memory != SHARED_MEMORY:
        return None
    fix = "Enlarge /dev/shm (docker run --shm-size=8g), or lower num_workers, prefetch_factor or the batch size."
    return Diagnosis("outside_torch", "a DataLoader worker found no room for its batch", [fix], _about_shared_memory())


def _about_shared_memory() -> tuple[tuple[str, str], ...]:
    room = limits.shared_memory_room()
    why = "Workers pass their batches through /dev/shm, and get a bus error when it is full."
    if room:
        why += f" It holds {format_bytes(room.limit)}."
    if room and room.free >= _AMPLE_SHARED_MEMORY:
        why += f" Now {format_bytes(room.free)} is free, so the cause may instead be a mapped file that was cut short."
    return (("Why", why),)


def _growth(failure: FailureState) -> Diagnosis | None:
    past, memory, asked, pile = failure.past, failure.memory, failure.figures.asked, failure.pile
    used = failure.readings.get(memory.used, 0)
    # A request that would not have fitted before the growth either is not the growth's fault.
    could_fit = asked <= past.grown + failure.readings.get(memory.free, asked)
    notable = past.grown > 0 and past.grown >= (LEAST_SHARE if past.findings else NOTABLE_SHARE) * used
    if not (could_fit and notable) or sum(each.size for each in failure.idle) > 2 * past.grown:
        return None
    finding = past.findings[0] if past.findings else None
    pile = pile if pile and pile.size >= MAIN_SHARE * min(past.grown, failure.room) else None
    trains = past.phase == "train" and past.train_steps and (failure.inventory.optimizers or failure.state.gradients)
    is_pass = past.phase != "train" or failure.calls.in_evaluation or (failure.calls.in_eval_mode and not trains)
    is_fault = finding and finding.status == "leak" and not (pile and failure.is_gathered_by_trainer(pile.example))
    if is_pass and memory != SHARED_MEMORY:
        if not (is_fault and past.train_steps) and (graph := _needless_graph(failure)):
            return graph._replace(grew=True)
        if pile and not is_fault and not pile.has_graphs:
            return _results(failure, pile)._replace(grew=True)
    rows: list[tuple[str, str]] = list(_about_shared_memory()) if memory == SHARED_MEMORY else []
    if finding:
        rows += [("Held by", finding.holder or (pile.holder if pile else "")), ("At", str(finding.location or ""))]
    elif pile:
        rows.append(("Held by", pile.holder))
    shared = _shared_memory(failure)
    traced = finding if finding and (finding.holder or not pile) else None
    fixes = repairs.for_finding(failure, traced, pile) if traced else repairs.for_growth(failure, pile)
    headline = f"a leak; memory had grown by {format_bytes(past.grown)}"
    return Diagnosis("leak", headline, shared.fixes if shared and not finding else fixes, tuple(rows), grew=True)


def _gathered(failure: FailureState) -> Diagnosis | None:
    """For growth that the curves have not shown: it was too quick, or its loop marks no steps."""
    pile, calls = failure.pile, failure.calls
    if pile is None or pile.size < MAIN_SHARE * failure.room:
        return None
    joined = shapes.same_size(pile.size, failure.figures.asked) and pile.items > 1 and calls.mentions("cat|stack")
    if not (joined or failure.is_gathered_by_trainer(pile.example) or filling.is_being_filled(failure, pile)):
        return None
    if graph := _needless_graph(failure) if calls.in_eval_mode or not failure.inventory.optimizers else None:
        return graph
    if calls.expects_backward is False and not pile.has_graphs and not filling.in_training_loop(failure, pile):
        return _results(failure, pile)
    if pile.has_graphs and pile.items > failure.past.train_steps + 1 and calls.expects_backward:
        headline = f"`{pile.holder}` keeps {pile.items:,} graphs, with {format_bytes(pile.size)}, for one backward"
        return Diagnosis("activations", headline, [repairs.BACKWARD_FOR_EACH])
    headline = f"a leak; `{pile.holder}` has gathered {format_bytes(pile.size)}"
    return Diagnosis("leak", headline, repairs.for_growth(failure, pile), grew=True)


def _comprehension(failure: FailureState) -> Diagnosis | None:
    if failure.calls.expects_backward is not False or failure.gone < MAIN_SHARE * failure.room:
        return None
    if not filling.is_lost_comprehension(failure):
        return None
    size = format_bytes(failure.gone)
    if failure.activations:
        headline = f"a comprehension gathers results with graphs that no backward will use, and holds {size}"
        return Diagnosis("needless_graph", headline, repairs.for_graph(failure, failure.gone))
    headline = f"this pass gathers more results than fit; {size} was in a comprehension"
    return Diagnosis("gathered_results", headline, repairs.for_results_in(failure, "the comprehension's result"))


def _results(failure: FailureState, pile: Pile) -> Diagnosis:
    what = f"`{pile.holder}`"
    if failure.is_gathered_by_trainer(pile.example):
        contents = "logits" if failure.kind_of(pile.example.shape) == shapes.LOGITS else "outputs"
        what = f"{pile.holder}, the {contents} of every batch"
    headline = f"this pass gathers more results than fit; {format_bytes(pile.size)} is in {what}"
    return Diagnosis("gathered_results", headline, repairs.for_results(failure, pile))


def _outside_torch(failure: FailureState) -> Diagnosis | None:
    figures = failure.figures
    taken = (figures.others or 0) if failure.memory == HOST else figures.outside - _CONTEXT
    limited = figures.allowed and figures.allowed < figures.allocated + figures.cached + figures.free
    # The host is shared as a rule, so others must have most of it.
    least = (2 * MAIN_SHARE if failure.memory == HOST else MAIN_SHARE / 2) * figures.total
    if limited or not figures.total or taken < least or figures.allocated + failure.still_needed > failure.room + taken:
        return None
    if (
        failure.memory != HOST
        and max(failure.pile.size if failure.pile else 0, sum(e.size for e in failure.idle)) > taken
    ):
        return None
    if figures.others is None or failure.memory.kind == "mps":
        who, size = "another process, or a library outside torch, holds", figures.outside
    elif figures.others >= figures.outside / 2:
        who, size = "other processes hold", figures.others
    else:
        who, size = "this process holds, outside torch's allocator,", figures.outside - figures.others
    headline = f"{who} {format_bytes(size)} of the {format_bytes(figures.total)}"
    return Diagnosis("outside_torch", headline, repairs.for_outside(failure))


def _fragmentation(failure: FailureState) -> Diagnosis | None:
    figures = failure.figures
    spare = figures.reusable + (failure.room - figures.allocated - figures.cached if figures.total else 0)
    in_use = failure.readings.get(HOST.used, 0) if failure.memory == HOST else figures.allocated
    enough = figures.asked and max(spare, figures.reusable) >= failure.still_needed
    if not enough or figures.reusable < NOTABLE_SHARE * in_use:
        return None
    headline = f"fragmentation; {format_bytes(max(spare, figures.reusable))} is free, but in pieces"
    if failure.memory == HOST:
        fix = "Add empty_cache to on_pressure, or set MALLOC_MMAP_THRESHOLD_=65536."
    else:
        fix = failure.device.fragmentation_fix() if failure.device else STEADY_SHAPES
    return Diagnosis("fragmentation", headline, [fix])


def _unused(failure: FailureState) -> Diagnosis | None:
    held_in = {each.trail.attribute for each in failure.held[:200] if each.kind == tree.TENSORS} - {""}
    unread = {name for name in held_in if attributes.need(name, failure.calls) is not Need.NOW}
    unused = failure.idle + [
        each
        for each in failure.held
        if each.kind in (tree.TENSORS, tree.GRAPH) and each.trail.attribute in unread and not each.trail.root.tag.idle
    ]
    size, figures = sum(each.size for each in unused), failure.figures
    fits = figures.allocated - size + failure.still_needed <= failure.room or not figures.total
    if size < max(NOTABLE_SHARE * failure.room, figures.shortfall) or not fits:
        return None
    if failure.calls.expects_backward is False and failure.activations > size:
        return None  # A graph that is not needed either has taken more.
    sizes: Counter[str] = Counter()
    for each in unused:
        sizes[repairs.variable_of(each)] += each.size
    names = [name for name, own in sizes.most_common(3) if own >= NOTABLE_SHARE * size]
    verb = "holds" if len(names) == 1 else "hold"
    listed = " and ".join(f"`{name}`" for name in names)
    headline = f"{listed} {verb} {format_bytes(sum(sizes[name] for name in names))} that this step does not use"
    return Diagnosis("unused_tensor", headline, repairs.for_unused(failure, unused, names))


def _needless_graph(failure: FailureState) -> Diagnosis | None:
    calls, least = failure.calls, NOTABLE_SHARE * failure.room
    # Without the graph, one tensor that is too large would still be.
    would_fit = 2 * failure.figures.asked <= failure.room - failure.state.present
    size = failure.activations + failure.size_of(tree.GRAPH)
    if calls.expects_backward is False and size >= least and would_fit:
        doing = "evaluation" if calls.in_eval_mode or calls.in_evaluation else "this pass"
        headline = f"{doing} builds a graph that no backward will use, and it holds {format_bytes(size)}"
        return Diagnosis("needless_graph", headline, repairs.for_graph(failure, size))
    least = max(least, MAIN_SHARE * failure.activations)
    unused = [each for each in failure.graphs.unused if each.device == failure.memory and each.module]
    if (size := sum(each.size for each in unused)) < least:
        return _cut_off(failure, least) if would_fit else None
    name = repairs.untrained_module(failure, unused)
    headline = f"`{name}` is in no optimizer, yet builds a graph that holds {format_bytes(size)}"
    fix = (
        f"Run {name} inside `with torch.no_grad():`, or call {name}.requires_grad_(False); frees {format_bytes(size)}."
    )
    return Diagnosis("needless_graph", headline, [fix])


def _cut_off(failure: FailureState, least: float) -> Diagnosis | None:
    graphs, running = failure.graphs.cut_off, failure.survey.running
    sizes = Counter({name: sum(each.size for each in graphs[name] if each.device == failure.memory) for name in graphs})
    for name, size in sizes.most_common(1):
        if size >= least and name:
            headline = f"`{name}` keeps a graph of {format_bytes(size)} that no backward will reach"
            fix = f"Compute {name} inside `with torch.no_grad():`; frees {format_bytes(size)}."
            return Diagnosis("needless_graph", headline, [fix])
        if size >= least and running:
            module = running.lineage()[0].path
            headline = f"this pass of `{module}` builds a graph of {format_bytes(size)} that no backward will reach"
            return Diagnosis("needless_graph", headline, repairs.for_graph(failure, size))
    return None
