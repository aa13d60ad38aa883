"""DataLoader workers whose private memory grows."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from leakcb.code import code_reading
from leakcb.code.values import closure_of
from leakcb.heap import objects, search, tree
from leakcb.heap.objects import is_a, of_class
from leakcb.heap.roots import Name, Roots
from leakcb.heap.tree import Node
from leakcb.heap.walk import Walk
from leakcb.leaks import thresholds
from leakcb.leaks.inspection import Detector, Inspection
from leakcb.model.evidence import Advice, Behaviour, Evidence, ExpectedEnd
from leakcb.model.findings import Location
from leakcb.model.gauges import WORKERS
from leakcb.model.sizes import format_bytes

_COPY_ON_ACCESS = Advice(
    "Reading a Python object writes its reference count, so each worker slowly copies all of {name}.",
    "Store {name} as one NumPy array or tensor, not as many Python objects.",
)
_CACHE = Advice(
    "Each worker fills its own copy of {name}.",
    "Drop the cache, bound it, or put it in one shared tensor made before the workers start.",
)
_UNEXPLAINED = Advice(
    "The workers' private memory grows, and nothing on the data set explains it.",
    "Run with num_workers=0, where leakcb can see inside.",
)
# Growth that nothing explains is told only well beyond what a worker copies anyway.
_UNEXPLAINED_SIZE = 4 * thresholds.WORKER_SIZE
# Python objects that take less than this lie on too few pages to matter.
_LEAST_COPIED = thresholds.WORKER_SIZE / 32
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__")


@dataclass(frozen=True)
class _Reason:
    """An attribute of the data set that can make a worker grow."""

    holder: str
    name: str
    location: Location | None
    copied_bytes: float = 0
    """How much reading its objects makes a worker copy; 0 for a cache."""
    bounded: bool = False
    persistent: bool = False
    """Whether the workers, and so their caches, last from one epoch to the next."""


class WorkerGrowth(Detector):
    """Nothing inside a worker can be walked, so the reason comes from the parent's copy of the data set."""

    def __init__(self) -> None:
        self._reason: _Reason | None = None
        self._last: Evidence | None = None
        self._generation = 0

    def examine(self, inspection: Inspection) -> Iterator[Evidence]:
        at, curves, growth = inspection.at, inspection.curves, inspection.curves.worker_growth()
        if growth is None or growth.size < thresholds.WORKER_SIZE:
            inspection.pending |= growth is not None
            if self._last and curves.worker_generation != self._generation:  # workers that exit resolve nothing
                yield self._last
            return
        if self._last is None:
            self._reason = _find_reason(inspection)
        reason, since = self._reason, self._last.since if self._last else inspection.position_at(growth.since)
        epochs, only_epoch = at.epoch - since.epoch, inspection.run_length.only_epoch
        copies = max(1.0, at.readings.get(WORKERS.private, 1) / max(1.0, at.readings.get(WORKERS.largest, 1)))
        behaviour, advice = Behaviour(expected_end=ExpectedEnd(firm=bool(reason and reason.bounded))), _CACHE
        if reason and reason.copied_bytes * copies >= growth.size / 2:
            behaviour, advice = Behaviour(never_intended=True), _COPY_ON_ACCESS
        elif reason is None or reason.copied_bytes:
            reason, advice = None, _UNEXPLAINED
            if growth.size >= _UNEXPLAINED_SIZE and not inspection.awaits_boundary(epochs):
                behaviour = Behaviour()
        elif not reason.bounded and not (reason.persistent and epochs < 1 and not only_epoch):
            behaviour = Behaviour(unbounded=True, outlived=epochs >= thresholds.EPOCHS_OUTLIVED)
        self._generation, self._last = (
            curves.worker_generation,
            Evidence(
                frozenset(["workers"]),
                "worker_growth",
                {WORKERS: growth.rate},
                since,
                growth.size / growth.rate,
                behaviour,
                holder=reason.holder if reason else None,
                location=reason.location if reason else None,
                contents=f"{format_bytes(growth.size)} more private memory in the workers",
                advice=advice.about(reason.name if reason else ""),
                trains=at.train_step > 0,
            ),
        )
        yield self._last


def _find_reason(inspection: Inspection) -> _Reason | None:
    loaders = [each for each in search.loader_iterators(search.newest_objects()) if each.get("_num_workers")]
    if not loaders:  # a data set of millions of objects makes the heap too large to search
        named = (node.example for _, node in inspection.walk.top.descendants() if is_a(node.example, DataLoader))
        tables = [{f"_{key}": value for key, value in inspection.walk.reader.variables(each).items()} for each in named]
        loaders = [each for each in tables if each.get("_num_workers")]
    persistent = any(each.get("_persistent_workers") for each in loaders)
    datasets = [each.get("_dataset") for each in loaders]
    walk = Walk(
        Roots(first=[(Name(tree.class_name(each), library=not tree.is_users(each)), each) for each in datasets])
    )
    paths = list(walk.top.descendants())
    for path, node in paths:
        if tree.is_users(node.example) and (is_a(node.example, Dataset) or len(path) == 1):
            for own, nodes in _reachable_containers(inspection, node.example):
                usage, value = code_reading.usage_of(inspection, own, nodes), nodes[-1].example
                if sites := usage.sites:
                    decorated = type(value) is objects.LRU_CACHE
                    limit = value.cache_info().maxsize if decorated else getattr(value, "maxlen", None)
                    bounded = usage.bounded or limit is not None
                    holder, name = tree.render(own, nodes), code_reading.word(own[-1])
                    return _Reason(holder, name, sites[0], 0, bounded, persistent)
    large = [(path, node) for path, node in paths if tree.EVERY in node.children and tree.EVERY not in path]
    large = [(path, node) for path, node in large if node.total.get(tree.PYTHON, 0) >= _LEAST_COPIED]
    if not large:
        return None
    path, node = max(large, key=lambda found: found[1].total.get(tree.PYTHON, 0))
    nodes = walk.top.along(path)
    name = code_reading.short_name(path, nodes)
    stores = [each for each in inspection.sources.named(name) if isinstance(getattr(each.node, "ctx", None), ast.Store)]
    stores.sort(key=lambda place: not isinstance(place.node, ast.Attribute))
    where = stores[0].location(hint=len(stores) > 1) if stores else None
    # Whole pages are copied, with whatever lies between the objects.
    return _Reason(tree.render(path, nodes), name, where, 2 * tree.all_bytes(node.total))


def _reachable_containers(inspection: Inspection, dataset: object) -> Iterator[tuple[tree.Path, list[Node]]]:
    """The containers among the attributes and globals that fetching a sample names."""
    reader = inspection.walk.reader

    def is_container(value: object) -> bool:
        shape = reader.shape(value)
        return type(value) is objects.LRU_CACHE or bool(shape.container and not shape.user)

    attributes: dict[str, Any] = {}
    for cls in reversed(of_class(type(dataset), "__mro__")):
        attributes.update(of_class(cls, "__dict__") if tree.is_users(cls) else {})
    attributes.update(dict.items(reader.variables(dataset)))
    functions, seen = [attributes.get(name) for name in _ENTRY_POINTS], set()
    for function in functions:
        if type(function) is not types.FunctionType or not tree.is_users(function):
            continue
        for name in function.__code__.co_names:
            if name in seen:
                continue
            seen.add(name)
            value = attributes[name] if name in attributes else function.__globals__.get(name)
            functions.append(value)
            path, owner = (
                ((Name(tree.class_name(dataset)), f".{name}"), dataset) if name in attributes else ((Name(name),), None)
            )
            nodes = [*([Node(dataset)] if name in attributes else []), Node(value, owner)]
            if is_container(value):
                yield path, nodes
            elif type(value) is types.FunctionType and tree.is_users(
                value
            ):  # A decorator keeps its cache in a closure.
                kept = ((key, each) for key, each in closure_of(value).items() if is_container(each))
                yield from (((*path, f".<closure>.{key}"), [*nodes, Node(each, value)]) for key, each in kept)
