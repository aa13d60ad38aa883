"""Turns the paths that grow into suspects: what piles up, on which line, and whether that is a leak or a buffer."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

from torch.utils.data import Dataset

from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.causes import cause_of, is_compilers, is_model_state, is_unmeasured
from leakcb.diagnosis.holder_groups import HolderGroup, contents, declared_bound
from leakcb.diagnosis.occupancy import Occupancy
from leakcb.diagnosis.path_history import GrowingPath
from leakcb.diagnosis.suspects import Inspection, Suspect, gauge_change, live_gauges, merge
from leakcb.diagnosis.verdicts import Evidence, judge
from leakcb.heap import tree
from leakcb.heap.objects import is_a
from leakcb.model.findings import Cause
from leakcb.model.sizes import KIB, MIB
from leakcb.usage import code_reading
from leakcb.usage.holder_usage import HolderUsage
from leakcb.usage.line_finder import LineFinder

LEAST_RATE, LEAST_SIZE = KIB, MIB
_LEAST_HOOKS, _LEAST_HANDLES = 16, 24
_LIBRARY_CALLS = {
    "hooks": r"register_\w*hook",
    "figures": "figure|subplots",
    "cycle_iterator": "cycle|tee",
    "queue": "put|put_nowait|submit|apply_async",
    "decorator": "lru_cache|cache",
    "files": "addHandler|open",
}


class Holders:
    def __init__(self, ignore: Sequence[str], watching: LineFinder) -> None:
        self._ignore, self._watching = ignore, watching
        self._occupancy = Occupancy()
        self._intents: dict[Hashable, HolderUsage] = {}
        self._recurring: dict[tree.Path, Suspect] = {}
        """Leaks that are cleared at a boundary and then begin again."""

    def suspects(self, look: Inspection, piles: list[HolderGroup]) -> list[Suspect]:
        if len(self._intents) > 256:
            self._intents.clear()
        shares = self._occupancy.graph_shares(piles[:16])
        found = [each for pile in piles[:16] if (each := self._suspect(look, pile, shares.get(pile.lead.path, 0)))]
        filled = {path for path, node in look.walk.top.descendants() if node.items} if self._recurring else set()
        told = {key for suspect in found if suspect.verdict == "leak" for key in suspect.keys}
        again = [suspect for path, suspect in self._recurring.items() if path in filled and not suspect.keys & told]
        return merge(again + [suspect for suspect in found if not any(suspect.keys & each.keys for each in again)])

    def ignores(self, *texts: str) -> bool:
        """`ignore` matches whole parts of a path, in a row."""
        paths = [_parts(text) for text in texts]
        return any(_parts(entry) in path for entry in self._ignore for path in paths)

    def locate(self, look: Inspection, pile: HolderGroup, topic: str) -> tuple[HolderUsage, Any]:
        lead = pile.lead
        seen_at = self._watching.line(lead.path)
        if (key := (lead.path, seen_at)) not in self._intents:
            fields = {label[2:-2] for each in pile.growers for label in each.path[1:] if label.startswith("['")}
            self._intents[key] = code_reading.intent_of(look, lead.path, lead.nodes, fields, seen_at)
        intent = self._intents[key]
        if topic in ("graph_list", "views", "shared_tensors"):
            intent = dataclasses.replace(intent, sites=code_reading.keeping_graphs(intent.sites))
        sure = code_reading.owned_by_user(lead.path, lead.nodes)
        where = code_reading.choose_location(intent, seen_at, sure=sure)
        if not seen_at and topic in _LIBRARY_CALLS and (where is None or topic == "hooks"):
            name = code_reading.short_name(lead.path, lead.nodes)
            homes = code_reading.home_files(look, lead.path, lead.nodes)
            where = code_reading.first_call(look, _LIBRARY_CALLS[topic], holder=name, homes=homes)
        if where is None and "._predictions" in lead.path:  # Lightning keeps what this returns
            where = code_reading.returned_by(look, "predict_step")
        return intent, where

    def _suspect(self, look: Inspection, pile: HolderGroup, graph_share: float) -> Suspect | None:
        lead, rise = pile.lead, pile.lead.rise
        cause, topic = cause_of(look, pile)
        sizes = self._occupancy.sizes(look, pile, graph_share if cause == "autograd_graph" else 0)
        size = sum(size for memory, size in sizes.items() if memory != "shm")
        holder = pile.holder()
        suspect = Suspect(pile.keys, "harmless", cause, "host", 0, 0, rise.first.at, holder)
        suspect.occupy(sizes, rise.steps, look.curves)
        suspect.trains, suspect.root = rise.trains, lead.path[0]
        suspect.unmeasured = is_unmeasured(pile)
        if self.ignores(holder, "".join([lead.path[0].text, *lead.path[1:]])) or is_model_state(pile):
            return suspect
        if is_compilers(look, pile):
            return None
        if not _matters(look, pile, cause, size):
            suspect.unmeasured = False
            return suspect
        intent, suspect.location = self.locate(look, pile, topic)
        source = suspect.location.source if suspect.location else ""
        users = code_reading.owned_by_user(lead.path, lead.nodes)
        if users and not intent.joins and not _accumulates(lead):
            return suspect  # each step's own data, which gets larger as images or sequences do
        evidence = Evidence(
            rise=rise,
            rising_floors=sum(point.at.step > rise.first.at.step for point in lead.series.floors),
            size=size,
            topic=topic,
            items=lead.by_items * lead.node.items / lead.node.count,
            bound=declared_bound(look.walk.reader, lead),
            users=users,
            discards_handle=re.match(r"(?!return|with)[\w.\[\]-]+\.register_\w+\(", source) is not None,
            in_dataset=any(is_a(node.owner, Dataset) for node in lead.nodes),
        )
        suspect.verdict, topic, suspect.horizon, suspect.leak_at_end = judge(look, evidence, intent)
        if suspect.verdict != "expected" and not rise.replaced:
            self._watching.request_length(lead.path, lead.node.example, look.walk.reader)
        if intent.keyed_by_shape and cause in ("tensor_accumulation", "python_objects"):
            suspect.cause = "compile_cache"
        if cause == "handles" and not _fills_shared_memory_first(look, pile, suspect):
            suspect.memory, suspect.elsewhere = "handles", suspect.rates
        name = code_reading.short_name(lead.path, lead.nodes)
        suspect.explanation, suspect.fix = advise(topic, name, source)
        suspect.contents = contents(pile, cause)
        if look.walk.cut_short or lead.node.items > 64:
            suspect.contents += " (estimated from a sample)" * (cause not in ("handles", "hook_accumulation"))
        enough = rise.rises >= 3 or look.urgent
        if not (enough and _confirmed_by_gauges(look, pile, suspect) and _is_enough(pile, cause, size / look.scale)):
            look.pending |= suspect.verdict != "expected"
            suspect.verdict, suspect.leak_at_end = "harmless", False
        if suspect.verdict == "leak" and intent.cleared and topic in ("graph_list", "views", "array_views"):
            self._recurring[lead.path] = suspect
        return suspect


def _parts(text: str) -> str:
    return "|" + "".join(f"{part}|" for part in re.findall(r"[^\s.\[\]'\"*()]+", text))


def _accumulates(grower: GrowingPath) -> bool:
    """A buffer that grows in place, or a linked list."""
    return not grower.rise.replaced or (not grower.by_items and bool(grower.node.children))


def _fills_shared_memory_first(look: Inspection, pile: HolderGroup, suspect: Suspect) -> bool:
    """A worker's batch that is kept takes a file descriptor, and its size in /dev/shm."""
    descriptors = (look.curves.headroom("handles") or math.inf) / pile.change[tree.HANDLES]
    return suspect.memory == "shm" and (look.curves.headroom("shm") or 0) / suspect.size < descriptors


def _matters(look: Inspection, pile: HolderGroup, cause: Cause, size: float) -> bool:
    if cause in ("hook_accumulation", "handles") or (pile.change.get(tree.OPAQUE, 0) > 0 and size > 4 * pile.size):
        return True
    rise = pile.lead.rise
    # A list for each of many logged numbers is no fault.
    lists = min(8.0, sum(grower.node.count for grower in pile.growers))
    heaviest = size / (lists if cause == "python_objects" else 1)
    if heaviest / rise.steps >= LEAST_RATE:
        return size >= LEAST_SIZE * look.scale / 8
    # Something large that is kept rarely, such as a figure an epoch.
    return size >= 8 * LEAST_SIZE and pile.lead.by_items and heaviest / rise.size >= 16 * KIB


def _is_enough(pile: HolderGroup, cause: Cause, size: float) -> bool:
    rise = pile.lead.rise
    if cause == "hook_accumulation":
        return rise.size / rise.last.count >= (_LEAST_HOOKS if rise.epochs < 4 else 4)
    if cause == "handles" and pile.change.get(tree.SHARED, 0) < 8 * LEAST_SIZE:
        return pile.change[tree.HANDLES] >= _LEAST_HANDLES * (1 if rise.epochs > 2 else 2)
    return size >= LEAST_SIZE


def _confirmed_by_gauges(look: Inspection, pile: HolderGroup, suspect: Suspect) -> bool:
    """A sample can mistake shared or mapped memory for growth; the process's own readings cannot."""
    if suspect.cause in ("hook_accumulation", "handles"):
        return True
    gauges = [gauge for gauge in live_gauges(suspect.memory) if gauge in look.at.readings]
    if pile.change.get(tree.HANDLES):
        gauges.append("host/mapped_files")
    series, first = pile.lead.series, pile.lead.rise.first.at
    moments = [point.at for point in (*series.points, *series.floors) if point.at.step >= first.step]
    grown = [gauge_change(moment, look.at, gauge) for gauge in gauges for moment in moments]
    return max(grown, default=suspect.size) >= suspect.size / 4
