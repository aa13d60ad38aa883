"""The paths that keep one object alive."""

from __future__ import annotations

import gc
import time
import types
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from leakcb.heap import graphs, objects, registries, tensors, tree
from leakcb.heap.objects import Kind, is_a
from leakcb.heap.roots import Name, find_roots
from leakcb.heap.search import nameless_iterators, newest_objects
from leakcb.heap.traversal import Traversal, indexed_elements, is_boundary
from leakcb.heap.tree import Node
from leakcb.heap.walk import paused

# These keep an answer within about a second on a heap of any size.
_SECONDS = 0.6
_MAX_OBJECTS = 200_000
_MAX_PATHS = 12
_MAX_ELEMENTS = 20_000
# Graph nodes come out of a small budget for the whole process; see `graphs`.
_MAX_GRAPHS, _MAX_GRAPH_NODES = 8, 200

# A link holds an object, the label that led to it, and the link before it.
_Link = tuple[Any, Any, Any]


def why_alive(obj: object) -> list[str]:
    """Return the paths that keep `obj` alive, shortest first. For a tensor, that includes views of its storage.

    Pass a weak reference to ask about an object without holding it; a dead one gives an empty list.
    """
    if type(obj) is weakref.ref and (obj := obj()) is None:
        return []
    with paused():
        search = _Search(obj, itself=True)
        roots = find_roots()
        found = search.run(roots.first) + search.run(roots.later)
        if search.cut_short:
            return [*found, "(the heap is too large to search in full, so there may be other paths)"]
        if not found:
            library = (entry for entry in registries.containers() if entry.length(entry.container))
            found = search.run([*nameless_iterators(newest_objects()), *registries.as_roots(library)])
        if not found and search.leads_to(gc.get_referents(obj), obj, _MAX_OBJECTS, _may_be_garbage):
            found.append("(no variable: a reference cycle holds it until gc.collect() runs)")
        return found


def sharers(tensor: torch.Tensor) -> list[str]:
    """The paths of the other tensors and graphs that use this tensor's storage."""
    with paused():
        roots = find_roots()
        return _Search(tensor, itself=False).run(roots.first + roots.later)


class _Search(Traversal):
    """Finds the paths to `goal`, if `itself` is true, and to the tensors and graphs that share its storage."""

    def __init__(self, goal: Any, *, itself: bool) -> None:
        super().__init__(_MAX_OBJECTS)
        self._goal, self._itself = goal, itself
        self._keys = {block.key for block in tensors.blocks(goal)} if is_a(goal, torch.Tensor) else set()
        self._graphs = 0

    def run(self, roots: list[tuple[Name, Any]]) -> list[str]:
        self.deadline = time.thread_time() + _SECONDS
        # What lies past a library's object comes last, since its paths help the user least.
        near: deque[_Link] = deque((value, name, None) for name, value in roots)
        far: deque[_Link] = deque()
        found = [_render(link) for link in near if link[0] is self._goal and self._itself]
        while (near or far) and len(found) < _MAX_PATHS:
            # Variables get extra time, so that one huge variable does not keep the others from being searched.
            if not self.within_limits(len(near), _SECONDS if near and near[0][2] is None else 0):
                self.cut_short |= bool(near)
                break
            distant, link = not near, (near or far).popleft()
            obj, shape = link[0], self.reader.shape(link[0])
            if obj is self._goal:
                if self._itself:
                    found.append(_render(link))
                continue
            if shape.kind in (Kind.ATOM, Kind.BUFFER) or self.reached(obj) or is_boundary(obj, shape):
                continue
            self.visited[id(obj)] = (obj, None)
            self.effort -= 1
            if shape.kind is Kind.TENSOR and (relation := self._relation(obj)):
                found.append(f"{_render(link)} ({relation})")
                continue
            plain = shape.user or shape.module or shape.kind is not Kind.INSTANCE
            queue = near if plain and not distant else far
            for label, value in self._all_edges(obj, shape):
                if value is not self._goal or queue is far:
                    queue.append((value, label, link))
                elif self._itself:
                    found.append(_render((value, label, link)))
        return list(dict.fromkeys(found))[:_MAX_PATHS]

    def _relation(self, tensor: torch.Tensor) -> str:
        if not self._keys:
            return ""
        if self._shares(tensor):
            return "shares its storage"
        if self._graphs < _MAX_GRAPHS and tensors.has_graph(tensor):
            self._graphs += 1
            if any(map(self._shares, graphs.held_by(tensor, _MAX_GRAPH_NODES)[0])):
                return "its autograd graph saved it"
        return ""

    def _shares(self, tensor: torch.Tensor) -> bool:
        return any(block.key in self._keys for block in tensors.blocks(tensor))

    def _all_edges(self, obj: Any, shape: objects.ClassLayout) -> Iterator[objects.Edge]:
        yield from self.edges(obj, shape)
        if shape.kind is Kind.CONTAINER:
            if objects.length(obj, shape) > _MAX_ELEMENTS:
                self.cut_short = True
                values = dict.values(obj) if shape.container is dict else shape.container.__iter__(obj)
                if id(self._goal) in map(id, values):
                    yield tree.EVERY, self._goal
            yield from indexed_elements(obj, shape, _MAX_ELEMENTS)


def _render(link: _Link | None) -> str:
    labels, nodes = [], []
    while link is not None:
        obj, label, link = link
        if label:
            labels.append(label)
            nodes.append(Node(obj, link[0] if link else None))
    # A path that the user can type is kept whole, however deep in a library it leads.
    for node in nodes if not labels[-1].library else ():
        node.owner = None
    return tree.render(tuple(reversed(labels)), nodes[::-1], with_data=True)


def _may_be_garbage(obj: object) -> bool:
    return gc.is_tracked(obj) and not is_a(obj, (type, types.ModuleType))
