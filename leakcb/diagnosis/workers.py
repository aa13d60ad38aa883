"""Why DataLoader workers grow, read from the parent's copy of the data set."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.holders import Holders
from leakcb.diagnosis.suspects import Inspection, Suspect
from leakcb.heap import objects, search, tree
from leakcb.heap.objects import is_a, of_class
from leakcb.heap.roots import Name, Roots
from leakcb.heap.tree import Node
from leakcb.heap.walk import Walk
from leakcb.model.findings import Location
from leakcb.model.sizes import MIB, format_bytes
from leakcb.usage import code_reading

_LEAST_SIZE = 16 * MIB
_MANY_OBJECTS = 5000
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__")


@dataclass(frozen=True)
class _Reason:
    topic: str = "workers"
    holder: str | None = None
    name: str = "it"
    location: Location | None = None
    size: float = 0
    bounded: bool = False
    persistent: bool = False


class Workers:
    def __init__(self, holders: Holders) -> None:
        self._holders = holders
        self._reason: _Reason | None = None
        self._last: Suspect | None = None
        self._generation = 0.0

    def suspects(self, look: Inspection) -> Iterator[Suspect]:
        growth = look.curves.worker_growth()
        if growth is None or growth.size < _LEAST_SIZE:
            look.pending |= growth is not None
            # Workers that exit resolve nothing.
            if self._last and look.curves.worker_generation != self._generation:
                yield self._last
            return
        self._reason = reason = self._reason or _find_reason(look)
        since = self._last.since if self._last else look.moment_at(growth.since)
        suspect = Suspect(
            frozenset(["workers"]), "waiting", "worker_growth", "workers", growth.rate, growth.size, since
        )
        suspect.holder, suspect.location, suspect.trains = reason.holder, reason.location, look.at.train_step > 0
        suspect.contents = f"{format_bytes(growth.size)} more private memory in the workers"
        suspect.explanation, suspect.fix = advise(reason.topic, reason.name)
        epochs = look.at.epoch - since.epoch
        copies = look.at.readings.get("workers/private", 1) / max(1.0, look.at.readings.get("workers/largest", 1))
        if reason.holder and self._holders.ignores(reason.holder):
            suspect.verdict = "harmless"
        elif reason.bounded:
            suspect.verdict = "expected"
        elif reason.topic == "copy_on_access" and reason.size * max(1.0, copies) >= growth.size / 2:
            suspect.verdict = "leak"
        elif reason.topic == "worker_cache" and not (reason.persistent and epochs < 1):
            suspect.verdict, suspect.leak_at_end = "leak" if epochs >= 2 else "growing", True
        elif reason.topic != "worker_cache":
            suspect.holder = suspect.location = None
            suspect.explanation, suspect.fix = advise("workers")
            if growth.size >= 4 * _LEAST_SIZE and not look.awaits_boundary(epochs):
                suspect.verdict = "growing"
        self._last, self._generation = suspect, look.curves.worker_generation
        yield suspect


def _find_reason(look: Inspection) -> _Reason:
    loaders = [each for each in search.loader_iterators(search.newest_objects()) if each.get("_num_workers")]
    if not loaders:  # a data set of millions of objects makes the heap too large to search
        named = (node.example for _, node in look.walk.top.descendants() if is_a(node.example, DataLoader))
        tables = [{f"_{key}": value for key, value in look.walk.reader.variables(each).items()} for each in named]
        loaders = [each for each in tables if each.get("_num_workers")]
    persistent = any(each.get("_persistent_workers") for each in loaders)
    datasets = [each.get("_dataset") for each in loaders]
    walk = Walk(
        Roots(first=[(Name(tree.class_name(each), library=not tree.is_users(each)), each) for each in datasets])
    )
    paths = list(walk.top.descendants())
    for path, node in paths:
        if tree.is_users(node.example) and (is_a(node.example, Dataset) or len(path) == 1):
            for label, owner, value in _reachable_containers(look, node.example):
                nodes = [Node(node.example), Node(value, owner)] if isinstance(label, str) else [Node(value)]
                own = (Name(tree.class_name(node.example)), label) if isinstance(label, str) else (label,)
                intent = code_reading.intent_of(look, own, nodes, set(), None)
                decorated = type(value) is objects.LRU_CACHE
                sites = [site for site in intent.sites if decorated or not _in_constructor(look, site)]
                if sites:
                    limit = value.cache_info().maxsize if decorated else getattr(value, "maxlen", None)
                    bounded = intent.bounded or limit is not None
                    holder, name = tree.render(own, nodes), code_reading.word(label)
                    return _Reason("worker_cache", holder, name, sites[0], 0, bounded, persistent)
    large = [(path, node) for path, node in paths if node.items >= _MANY_OBJECTS and tree.EVERY not in path]
    if not large:
        return _Reason()
    path, node = max(large, key=lambda found: found[1].total.get(tree.PYTHON, 0))
    nodes = walk.top.along(path)
    name = code_reading.short_name(path, nodes)
    stores = [each for each in look.sources.named(name) if isinstance(getattr(each.node, "ctx", None), ast.Store)]
    stores.sort(key=lambda place: not isinstance(place.node, ast.Attribute))
    where = stores[0].location(hint=len(stores) > 1) if stores else None
    # Whole pages are copied, with whatever lies between the objects.
    return _Reason("copy_on_access", tree.render(path, nodes), name, where, 2 * tree.all_bytes(node.total))


def _reachable_containers(look: Inspection, dataset: object) -> Iterator[tuple[Any, Any, Any]]:
    """(label, owner, container) for the attributes and globals that fetching a sample names."""
    reader = look.walk.reader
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
            if type(value) is objects.LRU_CACHE or (reader.shape(value).container and not reader.shape(value).user):
                yield (f".{name}", dataset, value) if name in attributes else (Name(name), None, value)


def _in_constructor(look: Inspection, site: Location) -> bool:
    return any(place.function_name in ("", "__init__") for place in look.sources.on_line(site.file, site.line)[:1])
