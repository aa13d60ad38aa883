"""Growth that the walks do not account for: widen the search, then tell garbage from native memory."""

from __future__ import annotations

import atexit
import math
from dataclasses import replace
from typing import Any

from leakcb.code import code_reading
from leakcb.code.line_finder import HEAP
from leakcb.detection.series import Rise
from leakcb.heap import keepers, search, tree
from leakcb.heap.effort import SAMPLES
from leakcb.heap.roots import Name, Roots
from leakcb.leaks import thresholds, wording
from leakcb.leaks.catalogue.hidden import EXIT_CALLBACKS
from leakcb.leaks.inspection import Detection, Detector, Inspection, MeasureWatch
from leakcb.leaks.unexplained import cuda_stacks, native_heap, orphans
from leakcb.leaks.unexplained.holder_search import HolderSearch, SearchStep
from leakcb.leaks.unexplained.iterators import Iterators
from leakcb.leaks.unexplained.manual_collection import Collections
from leakcb.leaks.unexplained.residual import Residual
from leakcb.model.advice import Advice
from leakcb.model.evidence import Behaviour, Evidence, ExpectedEnd
from leakcb.model.findings import Location
from leakcb.model.gauges import HOST, Memory
from leakcb.model.sizes import format_bytes
from leakcb.probes import malloc
from leakcb.support import pause

# A sample has misled a walk if it gives this many times the growth that the gauges show.
_OVERSTATED = 2


def key_of(memory: Memory) -> frozenset[str]:
    """All growth without a holder in one memory is one finding."""
    return frozenset([f"unattributed {memory}"])


class UnexplainedGrowth(Detector):
    """Searches all that variables reach, then garbage, then libraries' globals, and only then blames native code."""

    def __init__(self) -> None:
        self._residuals: dict[Memory, Residual] = {}
        self._inquiries: dict[Memory, HolderSearch] = {}
        self._collections = Collections()
        self._added: set[Name] = set()
        """The roots that were added to the last walk."""
        self._iterators, self._sought = Iterators(), False
        self._disturbed = self._in_heap = False
        """`_in_heap` is whether the growth has been traced to the C heap. That holds while the heap goes unread."""
        self._atexit, self._atexit_rises = atexit._ncallbacks(), 0
        self._device_lines: dict[Memory, Location | None] = {}

    def more_roots(self) -> list[tuple[Name, Any]]:
        places = dict.fromkeys(place for inquiry in self._inquiries.values() for place in inquiry.places)
        roots = [(place.name, value) for place, value in keepers.values_at(places)] + self._iterators.roots()
        self._added = {name for name, _ in roots}
        return roots

    def examine(self, inspection: Inspection) -> Detection:
        detection = Detection()
        self._iterators.keep_useful(inspection.walk)
        for inquiry in self._inquiries.values() if self._sought and self._iterators.are_followed else ():
            inquiry.wait_for_walks()
        self._sought = False
        self._collections.update(inspection)
        self._atexit_rises += bool(self._inquiries) and atexit._ncallbacks() > self._atexit
        self._atexit = atexit._ncallbacks()
        # The first inspection fills caches of leakcb's own, with source files among other things.
        disturbed, self._disturbed = self._disturbed, _refocus_overstated(inspection, detection) or not self._residuals
        own_bytes = sum(each.own_bytes for each in self._inquiries.values())
        may_search = not inspection.final and pause.has_time_for_a_search()
        for memory in inspection.memories:
            residual = self._residuals.setdefault(memory, Residual(memory))
            rise = residual.update(inspection, disturbed=disturbed, own_bytes=own_bytes)
            if not rise or not _is_unexplained(inspection, memory, rise, known=memory in self._inquiries):
                continue
            inquiry = self._inquiries.setdefault(memory, HolderSearch(memory))
            may_search = may_search and not self._search(inspection, detection, inquiry, rise)
            detection.look_again |= not inquiry.finished or inquiry.is_showing
            if rise.rate > thresholds.UNATTRIBUTED_RATE or memory != HOST or inquiry.orphans:
                evidence = self._explain(inspection, detection, inquiry, memory, rise)
                detection.look_again |= not evidence.significant
                if not inquiry.orphans and evidence.cause != "compile_cache" and rise.late_share >= thresholds.STEADY:
                    detection.unexplained[memory] = rise.size
                detection.evidence.append(evidence)
        return detection

    def _search(self, inspection: Inspection, detection: Detection, inquiry: HolderSearch, rise: Rise) -> bool:
        stage, places = inquiry.stage, len(inquiry.places)
        usual = Roots(inspection.roots.first, [root for root in inspection.roots.later if root[0] not in self._added])
        if not inquiry.advance(inspection, detection, usual, rise):
            return False
        if inquiry.stage is SearchStep.COMPARE_VARIABLES and not self._iterators.are_followed:
            self._iterators.wanted = self._sought = self._disturbed = True
        # A scan of the variables gives back what it takes, but only the heap's own count shows that.
        upsets = HOST.live_heap not in inspection.at.readings or stage >= SearchStep.NOTE_GARBAGE
        self._disturbed |= upsets or places != len(inquiry.places) or not inspection.focus.covers(detection.focus)
        return True

    def _explain(
        self, inspection: Inspection, detection: Detection, inquiry: HolderSearch, memory: Memory, rise: Rise
    ) -> Evidence:
        evidence = Evidence(
            key_of(memory), "unknown", {memory: rise.rate}, rise.first.at, rise.steps, trains=rise.trains
        )
        ready = inquiry.finished and not inquiry.is_showing
        if inquiry.orphans:
            evidence, ready = self._in_garbage(inspection, evidence, inquiry.orphans, rise), True
        elif self._atexit_rises > 1:
            where, advice = code_reading.first_call(inspection.program, "register"), Advice(EXIT_CALLBACKS.wording)
            evidence = replace(
                evidence, cause="python_objects", holder="atexit's callbacks", location=where, advice=advice
            )
        elif inquiry.keeper and (holder := _name_of(inspection, inquiry.keeper)):
            evidence = replace(evidence, holder=holder, advice=Advice(wording.SCATTERED, holder))
        elif memory != HOST:
            if ready and memory not in self._device_lines:
                self._device_lines[memory] = cuda_stacks.largest_line(memory)
            detection.record_stacks |= memory.kind == "cuda" and memory not in self._device_lines
            text = wording.ON_DEVICE if inquiry.in_full else wording.NOT_SEARCHED if ready else wording.UNKNOWN
            evidence = replace(evidence, location=self._device_lines.get(memory), advice=Advice(text))
        elif self._in_heap or HOST.live_heap in inspection.at.readings:
            if ready and rise.size >= thresholds.UNATTRIBUTED_SIZE * inspection.scale / 2:
                detection.watches.append(MeasureWatch(HEAP, malloc.live_bytes))
            self._in_heap = self._in_heap or (ready and inspection.lines.settled(HEAP))
            evidence, ready = _in_native_heap(inspection, evidence, rise), ready and self._in_heap
            if evidence.cause == "native_heap" and (inquiry.keeper or not inquiry.in_full):
                text = wording.NOT_SEARCHED if inquiry.finished and not inquiry.keeper else wording.UNKNOWN
                evidence = replace(evidence, cause="unknown", advice=Advice(text))
        else:
            text = wording.UNKNOWN if HOST.live_heap in inspection.curves.latest else wording.UNREAD_HEAP
            evidence = replace(evidence, advice=Advice(text))
        # A kind that is known for certain is told at half the size.
        scale = inspection.scale / 2 if evidence.behaviour.never_intended else math.sqrt(inspection.scale)
        significant = inspection.urgent or (ready and rise.size >= thresholds.UNATTRIBUTED_SIZE * scale)
        if evidence.behaviour != Behaviour() or inquiry.orphans:
            return replace(evidence, significant=significant)
        steady = rise.late_share >= thresholds.STEADY
        excused = not steady or (inspection.awaits_boundary(rise.epochs) and not inspection.run_length.only_epoch)
        behaviour = Behaviour(
            unbounded=steady and (evidence.cause != "unknown" or (memory != HOST and not evidence.holder)),
            outlived=rise.epochs >= thresholds.EPOCHS_OUTLIVED_IF_UNSURE,
            expected_end=ExpectedEnd() if excused else None,
        )
        return replace(evidence, behaviour=behaviour, significant=significant)

    def _in_garbage(self, inspection: Inspection, evidence: Evidence, found: search.Orphans, rise: Rise) -> Evidence:
        cause, holder, where, advice = orphans.describe(inspection.program, found)
        behaviour = Behaviour(never_intended=True)
        if found.kind == "cycle":  # The other kinds are beyond the collector.
            behaviour = self._collections.behaviour(inspection, rise)
        return replace(
            evidence,
            cause=cause,
            holder=holder,
            location=where,
            contents=f"about {format_bytes(rise.size)} that no variable refers to",
            advice=advice if behaviour.never_intended else Advice(wording.MANUAL_COLLECTION, holder or "it"),
            behaviour=behaviour,
        )


def _refocus_overstated(inspection: Inspection, detection: Detection) -> bool:
    """A sample that happens to meet the one entry that grows takes all entries to grow. Return whether one has."""
    for group in inspection.groups:
        lead, (memory, size) = group.lead, max(group.sizes.items(), key=lambda pair: pair[1])
        container = lead.named_nodes[-1]
        shown = max(map(lead.rise.gauge_change, memory.live))
        sampled = tree.EVERY in lead.path and container.items > SAMPLES
        if sampled and size >= max(thresholds.SEARCH_SIZE, _OVERSTATED * shown):
            detection.focus.dense.add(id(container.example))
    return not inspection.focus.covers(detection.focus)


def _name_of(inspection: Inspection, lead: keepers.Lead) -> str | None:
    """The walk's name for the deepest object on the lead that has most of its growth."""
    common = [hop for hop in lead.route if hop.growth >= lead.route[0].growth / 2]
    notes = (inspection.walk.visited.get(hop.id) for hop in reversed(common))
    paths = {id(node): path for path, node in inspection.walk.top.descendants()}
    path = next((paths[id(note[1])] for note in notes if note and id(note[1]) in paths), None)
    return tree.render(path, inspection.walk.top.along(path)) if path else None


def _is_unexplained(inspection: Inspection, memory: Memory, rise: Rise, *, known: bool) -> bool:
    """Once the growth is `known`, the exact gauge will do, since the searches' own memory can break the trend."""
    shown = known and rise.gauge_change(memory.live[0]) >= rise.size / 2
    least = thresholds.SEARCH_SIZE if rise.rate > thresholds.UNATTRIBUTED_RATE else thresholds.SLOW_SEARCH_SIZE
    holders = [each for each in inspection.found if memory in each.rates or each.cause == "autograd_graph"]
    return (
        rise.size >= least
        and (shown or inspection.curves.live_growth(memory) is not None)
        and not any(each.unmeasured for each in holders)
        and rise.rate >= thresholds.EXPLAINED_SHARE * sum(each.rates.get(memory, 0) for each in holders)
    )


def _in_native_heap(inspection: Inspection, evidence: Evidence, rise: Rise) -> Evidence:
    where, shapes = native_heap.hint(inspection)
    convolution, plans = native_heap.cudnn_plans(inspection)
    room, text = native_heap.cudnn_capacity() - rise.size, wording.SHAPE_CACHE
    if plans:  # growth that has passed the cache's limit is something else
        where, shapes, text = convolution if room > 0 else where, room > 0, wording.PLAN_CACHE
    if not shapes:
        return replace(evidence, cause="native_heap", location=where, advice=Advice(wording.NATIVE))
    if plans and room < math.inf:
        behaviour = Behaviour(expected_end=ExpectedEnd(firm=True, steps=room / rise.rate))
    else:
        unabated = rise.steps >= thresholds.UNABATED_STEPS and rise.late_share > thresholds.UNABATED
        behaviour = Behaviour(never_intended=unabated and not inspection.awaits_boundary(rise.epochs))
    return replace(evidence, cause="compile_cache", location=where, advice=Advice(text), behaviour=behaviour)
