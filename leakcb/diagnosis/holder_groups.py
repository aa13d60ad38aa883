"""Groups the paths that grow under the one name that the user would give them."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from leakcb.diagnosis.path_history import GrowingPath
from leakcb.heap import objects, tree
from leakcb.heap.objects import Reader, is_a
from leakcb.heap.tree import Path
from leakcb.model.findings import Cause
from leakcb.model.sizes import KIB, format_bytes
from leakcb.usage import code_reading

_GRAPH_BYTES = 2 * KIB  # the least that a graph holds; the curve tells the rest


@dataclass
class HolderGroup:
    """Growers that one name stands for, such as each layer's `history`. The first is the heaviest."""

    growers: list[GrowingPath]
    change: dict[Any, float]

    @property
    def lead(self) -> GrowingPath:
        return self.growers[0]

    @property
    def size(self) -> float:
        return weight(self.change)

    @property
    def sizes(self) -> dict[str, float]:
        """By memory, as far as a walk can add it up."""
        sizes = tree.bytes_by_memory(self.change)
        sizes["host"] += _GRAPH_BYTES * self.change.get(tree.GRAPHS, 0)
        return {memory: size for memory, size in sizes.items() if size > 0 or memory == "host"}

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(repr(grower.path) for grower in self.growers)

    def holder(self) -> str:
        lead = self.lead
        path = lead.path
        if weight(lead.change()) < 0.8 * self.size:
            for other in self.growers[1:]:
                if len(other.path) == len(path) and other.path[0] == path[0]:
                    pairs = zip(path, other.path, strict=True)
                    path = tuple(a if a == b else tree.EVERY if a.startswith("[") else ".*" for a, b in pairs)
        return tree.render((*path, *_inner_labels(lead)), lead.nodes)


def gather(growers: list[GrowingPath]) -> list[HolderGroup]:
    """Heaviest first. A grower inside another one is part of that."""
    paths = {grower.path for grower in growers}
    groups: dict[Hashable, list[GrowingPath]] = {}
    for grower in growers:
        path = grower.path
        if not any(path[:cut] in paths and path[cut] == tree.EVERY for cut in range(1, len(path))):
            last = max(i for i, label in enumerate(path) if code_reading.word(label))
            owner = grower.nodes[last].owner
            groups.setdefault((path[last], id(type(owner)), path[0] if last else None), []).append(grower)
    piles = []
    for group in groups.values():
        group.sort(key=lambda grower: -weight(grower.change()))
        change: Counter[Any] = Counter()
        for grower in group:
            change.update(grower.change())
        piles.append(HolderGroup(group, dict(change)))
    return sorted(piles, key=lambda pile: -pile.size)


def contents(pile: HolderGroup, cause: Cause) -> str:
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


def declared_bound(reader: Reader, grower: GrowingPath) -> float | None:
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


def weight(change: dict[Any, float]) -> float:
    return tree.all_bytes(change) + _GRAPH_BYTES * change.get(tree.GRAPHS, 0)


def _inner_labels(grower: GrowingPath) -> Path:
    """Down to the field that has nearly all of the memory, as in `outputs[*]['mask']`."""
    labels: list[str] = []
    node = grower.node
    if "hooks" in code_reading.word(grower.path[-1]):
        return ()
    while node.children and len(labels) < 3 and not node.own.get(tree.TENSORS) and not node.own.get(tree.ERRORS):
        label, child = max(node.children.items(), key=lambda item: weight(item[1].total))
        if weight(child.total) < 0.6 * weight(node.total) or (labels and label.startswith("._")):
            break
        labels.append(label)
        node = child
    return tuple(labels)
