"""Turns the paths that grow into suspects: what piles up, on which line, and whether that is a leak or a buffer."""

from __future__ import annotations

import dataclasses
import queue
import re
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from leakcb.diagnosis import code_reading, objects, tree
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.intent import Intent
from leakcb.diagnosis.objects import Reader, is_a
from leakcb.diagnosis.suspects import Look, Suspect, gauge_change, live_gauges
from leakcb.diagnosis.tracks import Grower
from leakcb.diagnosis.tree import Path
from leakcb.diagnosis.verdicts import Evidence, judge
from leakcb.diagnosis.watching import Watching
from leakcb.findings import Cause
from leakcb.sizes import KIB, MIB, format_bytes

LEAST_RATE, LEAST_SIZE = KIB, MIB
_GRAPH_BYTES = 2 * KIB  # the least that a graph holds; the curve tells the rest
_LEAST_HOOKS, _LEAST_HANDLES = 16, 24
_LIBRARY_CALLS = {
    "hooks": r"register_\w*hook",
    "figures": "figure|subplots",
    "cycle_iterator": "cycle|tee",
    "queue": "put|put_nowait|submit|apply_async",
    "decorator": "lru_cache|cache",
    "files": "addHandler|open",
}


@dataclass
class Pile:
    """Growers that one name stands for, such as each layer's `history`. The first is the heaviest."""

    growers: list[Grower]
    change: dict[Any, float]

    @property
    def lead(self) -> Grower:
        return self.growers[0]

    @property
    def size(self) -> float:
        return _weight(self.change)

    @property
    def memory(self) -> str:
        devices = {key[0] for key in self.change if type(key) is tuple} - {"host"}
        device = max(devices, key=lambda name: tree.data_bytes(self.change, name), default=None)
        return str(device) if device and tree.data_bytes(self.change, device) > self.size / 8 else "host"

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(repr(grower.path) for grower in self.growers)

    def holder(self) -> str:
        lead = self.lead
        path = lead.path
        if _weight(lead.change()) < 0.8 * self.size:
            for other in self.growers[1:]:
                if len(other.path) == len(path) and other.path[0] == path[0]:
                    pairs = zip(path, other.path, strict=True)
                    path = tuple(a if a == b else tree.EVERY if a.startswith("[") else ".*" for a, b in pairs)
        return tree.render((*path, *_inner_labels(lead)), lead.nodes)


class Holders:
    def __init__(self, ignore: Sequence[str], watching: Watching) -> None:
        self._ignore, self._watching = ignore, watching
        self._intents: dict[Hashable, Intent] = {}

    def suspects(self, look: Look, piles: list[Pile]) -> list[Suspect]:
        if len(self._intents) > 256:
            self._intents.clear()
        return merge([suspect for pile in piles[:16] if (suspect := self._suspect(look, pile))])

    def ignores(self, *texts: str) -> bool:
        """`ignore` matches whole parts of a path, in a row."""
        paths = [_parts(text) for text in texts]
        return any(_parts(entry) in path for entry in self._ignore for path in paths)

    def locate(self, look: Look, pile: Pile, topic: str) -> tuple[Intent, Any]:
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
            where = code_reading.first_call(look, _LIBRARY_CALLS[topic])
        if where is None and "._predictions" in lead.path:  # Lightning keeps what this returns
            where = code_reading.returned_by(look, "predict_step")
        return intent, where

    def _suspect(self, look: Look, pile: Pile) -> Suspect | None:
        lead, rise, memory = pile.lead, pile.lead.rise, pile.memory
        cause, topic = _cause(look, pile)
        size = pile.size if memory == "host" else tree.data_bytes(pile.change, memory)
        holder = pile.holder()
        suspect = Suspect(pile.keys, "harmless", cause, memory, size / rise.steps, size, rise.first.at, holder)
        suspect.trains, suspect.root = rise.trains, lead.path[0]
        suspect.unmeasured = _is_unmeasured(pile)
        if self.ignores(holder, "".join([lead.path[0].text, *lead.path[1:]])) or _is_model_state(pile):
            return suspect
        if _is_compilers(look, pile):
            return None
        if not _matters(look, pile, suspect):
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
        if cause == "handles":
            suspect.memory = "handles"
        name = code_reading.short_name(lead.path, lead.nodes)
        suspect.explanation, suspect.fix = advise(topic, name, source)
        suspect.contents = contents(pile, cause)
        if look.walk.cut_short or lead.node.items > 64:
            suspect.contents += " (estimated from a sample)" * (cause not in ("handles", "hook_accumulation"))
        enough = rise.rises >= 3 or look.urgent
        if not (enough and _confirmed_by_gauges(look, pile, suspect) and _is_enough(pile, suspect, look.scale)):
            look.pending |= suspect.verdict != "expected"
            suspect.verdict, suspect.leak_at_end = "harmless", False
        return suspect


def gather(growers: list[Grower]) -> list[Pile]:
    """Heaviest first. A grower inside another one is part of that."""
    paths = {grower.path for grower in growers}
    groups: dict[Hashable, list[Grower]] = {}
    for grower in growers:
        path = grower.path
        if not any(path[:cut] in paths and path[cut] == tree.EVERY for cut in range(1, len(path))):
            last = max(i for i, label in enumerate(path) if code_reading.word(label))
            owner = grower.nodes[last].owner
            groups.setdefault((path[last], id(type(owner)), path[0] if last else None), []).append(grower)
    piles = []
    for group in groups.values():
        group.sort(key=lambda grower: -_weight(grower.change()))
        change: Counter[Any] = Counter()
        for grower in group:
            change.update(grower.change())
        piles.append(Pile(group, dict(change)))
    return sorted(piles, key=lambda pile: -pile.size)


def merge(suspects: list[Suspect]) -> list[Suspect]:
    """One line, or two neighbours that do the same (predictions and targets), is one fault."""
    order = ["leak", "growing", "waiting", "expected", "harmless"]
    merged: list[Suspect] = []
    for suspect in sorted(suspects, key=lambda each: (order.index(each.verdict), not each.holder, -each.rate)):
        same = next((other for other in merged if _same_fault(other, suspect)), None)
        if same is None:
            merged.append(dataclasses.replace(suspect))
        else:
            same.keys |= suspect.keys
            if same.memory == suspect.memory and bool(same.holder) == bool(suspect.holder):
                same.rate, same.size = same.rate + suspect.rate, same.size + suspect.size
            if same.location != suspect.location and suspect.holder:
                same.explanation += f" The same goes for {suspect.holder}."
    return merged


def contents(pile: Pile, cause: Cause) -> str:
    nodes = [grower.node for grower in pile.growers]
    items = sum(grower.node.items for grower in pile.growers if grower.by_items)
    count = sum(node.total.get(tree.TENSORS, 0) for node in nodes)
    if cause in ("hook_accumulation", "handles"):
        return f"{items:,.0f} {'hooks' if cause == 'hook_accumulation' else 'items, each with a handle'}"
    if cause == "autograd_graph":
        return f"{count:,.0f} tensors, each with its autograd graph"
    size = format_bytes(sum(tree.all_bytes(node.total) for node in nodes))
    if cause == "view_pins_storage":
        viewed = format_bytes(sum(node.total.get(tree.VIEWED, 0) for node in nodes))
        return f"{count or items:,.0f} views of {viewed} in all, which keep {size}"
    if not items:
        return size
    return f"{count:,.0f} tensors, {size}" if count >= items else f"{items:,.0f} items, {size}"


def declared_bound(reader: Reader, grower: Grower) -> float | None:
    holder, owner = grower.node.example, grower.node.owner
    if is_a(holder, deque) and deque.maxlen.__get__(holder) is not None:  # type: ignore[attr-defined]
        return float(deque.maxlen.__get__(holder))  # type: ignore[attr-defined]
    if type(holder) is objects.LRU_CACHE:
        return holder.cache_info().maxsize  # type: ignore[no-any-return]
    # queue.Queue, cachetools and their like.
    for name, value in [] if tree.is_users(owner) else list(dict.items(reader.variables(owner))):
        if (
            type(name) is str
            and re.search("max_?(size|len|queue)$|capacity$", name)
            and type(value) is int
            and value > 0
        ):
            return value
    return None


def _same_fault(a: Suspect, b: Suspect) -> bool:
    if not (a.location and b.location and a.location.file == b.location.file):
        return False
    distance = abs(a.location.line - b.location.line)
    return distance == 0 or (distance == 1 and a.cause == b.cause and a.verdict == b.verdict)


def _parts(text: str) -> str:
    return "|" + "".join(f"{part}|" for part in re.findall(r"[^\s.\[\]'\"*()]+", text))


def _weight(change: dict[Any, float]) -> float:
    return tree.all_bytes(change) + _GRAPH_BYTES * change.get(tree.GRAPHS, 0)


def _inner_labels(grower: Grower) -> Path:
    """Down to the field that has nearly all of the memory, as in `outputs[*]['mask']`."""
    labels: list[str] = []
    node = grower.node
    if "hooks" in code_reading.word(grower.path[-1]):
        return ()
    while node.children and len(labels) < 3 and not node.own.get(tree.TENSORS) and not node.own.get(tree.ERRORS):
        label, child = max(node.children.items(), key=lambda item: _weight(item[1].total))
        if _weight(child.total) < 0.6 * _weight(node.total) or (labels and label.startswith("._")):
            break
        labels.append(label)
        node = child
    return tuple(labels)


def _cause(look: Look, pile: Pile) -> tuple[Cause, str]:
    """The cause, and the topic of the advice."""
    lead, change = pile.lead, pile.change
    node, rise = lead.node, lead.rise
    words = [code_reading.word(label) for label in lead.path]
    if "hooks" in words[-1] and not code_reading.owned_by_user(lead.path, lead.nodes):
        return "hook_accumulation", "hooks"
    for gauge in ("threads", "files"):
        if 0 < change.get(tree.HANDLES, 0) <= 2 * gauge_change(rise.first.at, look.at, f"handles/{gauge}"):
            return "handles", "shared_tensors" if change.get(tree.TENSORS) and gauge == "files" else gauge
    data = tree.data_bytes(change)
    count = change.get(tree.TENSORS, 0)
    in_tensors = data + 400 * count >= pile.size * (0.5 if count else 0.8)
    kept: Cause = "tensor_accumulation" if in_tensors else "python_objects"
    if change.get(tree.ERRORS, 0) > 0:
        return kept, "reraised" if is_a(node.example, BaseException) else "errors"
    if change.get(tree.GRAPHS, 0) >= 0.5 * max(2, min(count, rise.size) / 4):
        return "autograd_graph", "graph_list"
    if in_tensors and data > 4 * max(1.0, change.get(tree.VIEWED, 0)):
        return "view_pins_storage", "views" if count else "array_views"
    return kept, _container_topic(pile, words) or (
        "joined" if rise.replaced else "tensors" if in_tensors else "objects"
    )


def _container_topic(pile: Pile, words: list[str]) -> str:
    lead = pile.lead
    holder, owner = lead.node.example, lead.node.owner
    if type(holder) is objects.LRU_CACHE:
        return "decorator"
    if is_a(owner, queue.Queue) or is_a(holder, queue.SimpleQueue):
        return "queue"
    if objects.of_class(type(holder), "__module__") == "itertools":
        return "cycle_iterator"
    if any(objects.of_class(cls, "__name__") == "Metric" for cls in objects.of_class(type(owner), "__mro__")):
        return "metric"
    if words[-1] == "figs":
        return "figures"
    return "registry" if lead.path[0].library and not lead.path[0].scope and lead.path[0].text != "dataset" else ""


def _is_model_state(pile: Pile) -> bool:
    """Optimizer state appears lazily, and layers may be added or unfrozen as training goes."""
    nodes = pile.lead.nodes
    if any(is_a(node.owner, torch.optim.Optimizer) for node in nodes) and "hooks" not in str(pile.lead.path[-1]):
        return not tree.is_users(nodes[-1].owner)
    return is_a(nodes[-1].example, torch.nn.Module) and any(key[1:] == (tree.PARAMETERS,) for key in pile.change)


def _is_compilers(look: Look, pile: Pile) -> bool:
    """Each compilation leaves entries in many of torch's registries; that is one fault, and told as such."""
    lead = pile.lead
    return lead.path[0].library and gauge_change(lead.rise.first.at, look.at, "compilations") >= 2


def _is_unmeasured(pile: Pile) -> bool:
    return any(pile.change.get(key, 0) > 0 for key in (tree.GRAPHS, tree.OPAQUE, tree.ERRORS, tree.HANDLES))


def _accumulates(grower: Grower) -> bool:
    """A buffer that grows in place, or a linked list."""
    return not grower.rise.replaced or (not grower.by_items and bool(grower.node.children))


def _unclaimed(pile: Pile, gauge: str) -> float:
    """The gauge's rise, less what the walks saw arrive in other holders."""
    first, last, memory = pile.lead.rise.first.at, pile.lead.rise.last.at, gauge.rpartition("/")[0]
    own = tree.data_bytes(pile.change, memory) + pile.change.get(tree.PYTHON, 0) * (memory == "host")
    return gauge_change(first, last, gauge) - max(0.0, gauge_change(first, last, f"{memory}/walked") - own)


def _matters(look: Look, pile: Pile, suspect: Suspect) -> bool:
    if suspect.cause in ("hook_accumulation", "handles"):
        return True
    rise = pile.lead.rise
    if suspect.cause == "autograd_graph":
        # A walk does not follow graphs; the gauge says what they hold.
        grown = _unclaimed(pile, next((each for each in live_gauges(suspect.memory) if each in look.at.readings), ""))
        if grown > suspect.size:
            suspect.size, suspect.rate = grown, grown / rise.steps
    elif pile.change.get(tree.OPAQUE, 0) > 0:
        # Objects with memory of their own, such as images: the gauge says how much.
        grown = _unclaimed(pile, "host/live_heap")
        if grown > max(8 * MIB, 4 * suspect.size) and look.curves.growth("host/live_heap"):
            suspect.size, suspect.rate = grown, grown / rise.steps
            return True
    # A list for each of many logged numbers is no fault.
    lists = min(8.0, sum(grower.node.count for grower in pile.growers))
    heaviest = suspect.size / (lists if suspect.cause == "python_objects" else 1)
    if heaviest / rise.steps >= LEAST_RATE:
        return suspect.size >= LEAST_SIZE * look.scale / 8
    # Something large that is kept rarely, such as a figure an epoch.
    return suspect.size >= 8 * LEAST_SIZE and pile.lead.by_items and heaviest / rise.size >= 16 * KIB


def _is_enough(pile: Pile, suspect: Suspect, scale: float) -> bool:
    rise = pile.lead.rise
    if suspect.cause == "hook_accumulation":
        return rise.size / rise.last.count >= (_LEAST_HOOKS if rise.epochs < 4 else 4)
    if suspect.cause == "handles":
        return pile.change[tree.HANDLES] >= _LEAST_HANDLES * (1 if rise.epochs > 2 else 2)
    return suspect.size >= LEAST_SIZE * scale


def _confirmed_by_gauges(look: Look, pile: Pile, suspect: Suspect) -> bool:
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
