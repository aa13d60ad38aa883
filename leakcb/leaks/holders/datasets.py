"""Finds the attribute of a data set that can make DataLoader workers grow: a cache, or many Python objects."""

from __future__ import annotations

import types
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from torch.utils.data import DataLoader, Dataset

from leakcb.code import code_reading
from leakcb.code.bytecode.routine import Expr, Op
from leakcb.code.code_reading import Program
from leakcb.code.functions import closure_of
from leakcb.heap import objects, tracked, tree
from leakcb.heap.objects import Reader, is_a, of_class
from leakcb.heap.roots import Name, Roots
from leakcb.heap.tree import Node, Path
from leakcb.heap.walk import Walk
from leakcb.leaks import thresholds
from leakcb.model.findings import Location

# Python objects that take less than this lie on too few pages to matter.
_LEAST_COPIED = thresholds.WORKER_SIZE / 32
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__")


@dataclass(frozen=True)
class DatasetAttribute:
    holder: str
    name: str
    location: Location | None
    copied_bytes: float = 0
    """How much reading its objects makes a worker copy; 0 for a cache."""
    bounded: bool = False
    persistent: bool = False
    """Whether the workers, and so their caches, last from one epoch to the next."""


def find_attribute(program: Program) -> DatasetAttribute | None:
    loaders = _loaders_with_workers(program)
    datasets = [each.get("_dataset") for each in loaders]
    walk = Walk(Roots([(Name(tree.class_name(each), library=not tree.is_users(each)), each) for each in datasets]))
    if cache := _cache(program, walk):
        return replace(cache, persistent=any(each.get("_persistent_workers") for each in loaders))
    return _many_objects(program, walk)


def _loaders_with_workers(program: Program) -> list[dict[str, Any]]:
    """The variables of each running loader, under the names that its iterator has for them."""
    iterators = [each for each in tracked.loader_iterators() if each.get("_num_workers")]
    if iterators:
        return iterators
    # A data set of millions of objects makes the heap too large to search, so the walk's loaders must do.
    loaders = []
    for _, node in program.walk.top.descendants():
        if is_a(node.example, DataLoader):
            variables = program.walk.reader.variables(node.example)
            loaders.append({f"_{name}": value for name, value in variables.items()})
    return [each for each in loaders if each.get("_num_workers")]


def _cache(program: Program, walk: Walk) -> DatasetAttribute | None:
    """The first container that fetching a sample adds to."""
    for outer, node in walk.top.descendants():
        is_dataset = is_a(node.example, Dataset) or len(outer) == 1
        if not is_dataset or not tree.is_users(node.example):
            continue
        for path, nodes in _containers_in_use(program.walk.reader, node.example):
            usage = code_reading.usage_of(program, path, nodes)
            if usage.sites:
                bounded = usage.bounded or _has_capacity(nodes[-1].example)
                name = code_reading.word(path[-1])
                return DatasetAttribute(tree.render(path, nodes), name, usage.sites[0], bounded=bounded)
    return None


def _has_capacity(container: Any) -> bool:
    if type(container) is objects.LRU_CACHE:
        return container.cache_info().maxsize is not None
    return getattr(container, "maxlen", None) is not None


def _many_objects(program: Program, walk: Walk) -> DatasetAttribute | None:
    """The outermost container with the most bytes in Python objects, whose reference counts a worker writes."""
    sizes = {
        path: node.total.get(tree.PYTHON, 0)
        for path, node in walk.top.descendants()
        if tree.EVERY in node.children and tree.EVERY not in path
    }
    if max(sizes.values(), default=0) < _LEAST_COPIED:
        return None
    path = max(sizes, key=sizes.__getitem__)
    nodes = walk.top.along(path)
    name = code_reading.short_name(path, nodes)
    stores = program.search.stores(name)
    where = code_reading.likeliest(stores, lambda site: not site.routine.stores(Expr(Op.ATTRIBUTE, name)))
    # Whole pages are copied, with whatever lies between the objects.
    return DatasetAttribute(tree.render(path, nodes), name, where, copied_bytes=2 * tree.all_bytes(nodes[-1].total))


def _containers_in_use(reader: Reader, dataset: object) -> Iterator[tuple[Path, list[Node]]]:
    """The containers among the attributes and globals that fetching a sample names."""
    attributes = _attributes(reader, dataset)
    functions = [attributes.get(name) for name in _ENTRY_POINTS]
    seen = set()
    for function in filter(_is_users_function, functions):
        for name in function.__code__.co_names:
            if name in seen:
                continue
            seen.add(name)
            if name in attributes:
                value = attributes[name]
                path: Path = (Name(tree.class_name(dataset)), f".{name}")
                nodes = [Node(dataset), Node(value, dataset)]
            else:
                value = function.__globals__.get(name)
                path, nodes = (Name(name),), [Node(value)]
            if _is_container(reader, value):
                yield path, nodes
            elif _is_users_function(value):
                functions.append(value)
                # A decorator keeps its cache in a closure.
                for key, kept in closure_of(value).items():
                    if _is_container(reader, kept):
                        yield (*path, f".<closure>.{key}"), [*nodes, Node(kept, value)]


def _attributes(reader: Reader, dataset: object) -> dict[str, Any]:
    """Its own, and those of its classes that are the user's."""
    attributes: dict[str, Any] = {}
    for cls in filter(tree.is_users, reversed(of_class(type(dataset), "__mro__"))):
        attributes.update(of_class(cls, "__dict__"))
    attributes.update(dict.items(reader.variables(dataset)))
    return attributes


def _is_users_function(value: object) -> TypeGuard[types.FunctionType]:
    return type(value) is types.FunctionType and tree.is_users(value)


def _is_container(reader: Reader, value: object) -> bool:
    layout = reader.layout(value)
    return type(value) is objects.LRU_CACHE or bool(layout.container and not layout.user)
