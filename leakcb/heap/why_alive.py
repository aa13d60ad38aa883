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
from leakcb.heap.objects import Kind, Reader, is_a
from leakcb.heap.roots import Name, find_roots
from leakcb.heap.search import nameless_iterators, newest_objects
from leakcb.heap.tree import Node
from leakcb.heap.walk import paused
from leakcb.support import user_code

_SECONDS = 0.6
_MAX_OBJECTS = 200_000
_MAX_PATHS = 12
_MAX_ELEMENTS = 20_000
_MAX_GRAPHS = 8

# An object, the label that led to it, and the link before.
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
            library = (entry for entry in registries.containers() if entry[2](entry[1]))
            found = search.run([*nameless_iterators(newest_objects()), *registries.as_roots(library)])
        if not found and _in_cycle(obj, search):
            found.append("(no variable: a reference cycle holds it until gc.collect() runs)")
        return found


def sharers(tensor: torch.Tensor) -> list[str]:
    """The paths of the other tensors and graphs that use this tensor's storage."""
    with paused():
        roots = find_roots()
        return _Search(tensor, itself=False).run(roots.first + roots.later)


class _Search:
    def __init__(self, goal: object, *, itself: bool) -> None:
        self._goal, self._itself = goal, itself
        self._keys = {block.key for block in tensors.blocks(goal)} if is_a(goal, torch.Tensor) else set()  # type: ignore[arg-type]
        self._reader = Reader()
        self.stops = set(user_code.loaded_modules()[0])
        self._seen: dict[int, Any] = dict.fromkeys(self.stops)
        self._graphs = 0
        self.cut_short = False

    def run(self, roots: list[tuple[Name, Any]]) -> list[str]:
        deadline = time.thread_time() + _SECONDS
        found: list[str] = []
        # What lies past a library's object comes last, as its paths are the least use.
        near: deque[_Link] = deque((value, name, None) for name, value in roots)
        far: deque[_Link] = deque()
        found += [_render(link) for link in near if link[0] is self._goal and self._itself]
        while (near or far) and len(found) < _MAX_PATHS:
            # One huge variable must not keep the others from being looked at.
            grace = _SECONDS if near and near[0][2] is None else 0
            if len(self._seen) + len(near) > _MAX_OBJECTS or time.thread_time() > deadline + grace:
                self.cut_short |= bool(near)
                break
            distant, link = not near, (near or far).popleft()
            obj, shape = link[0], self._reader.shape(link[0])
            if obj is self._goal:
                found += [_render(link)] * self._itself
                continue
            if shape.kind in (Kind.ATOM, Kind.BUFFER, Kind.STOP) or id(obj) in self._seen:
                continue
            self._seen[id(obj)] = obj
            if shape.kind is Kind.TENSOR and (relation := self._relation(obj)):
                found.append(f"{_render(link)} ({relation})")
                continue
            plain = shape.user or shape.module or shape.kind is not Kind.INSTANCE
            queue = near if plain and not distant else far
            for label, value in self._edges(obj, shape):
                if value is self._goal and queue is near:
                    found += [_render((value, label, link))] * self._itself
                else:
                    queue.append((value, label, link))
        return list(dict.fromkeys(found))[:_MAX_PATHS]

    def _relation(self, tensor: torch.Tensor) -> str:
        if not self._keys:
            return ""
        if self._shares(tensor):
            return "shares its storage"
        if self._graphs < _MAX_GRAPHS and tensors.has_graph(tensor):
            self._graphs += 1
            if any(map(self._shares, graphs.held_by(tensor, 200)[0])):
                return "its autograd graph saved it"
        return ""

    def _shares(self, tensor: torch.Tensor) -> bool:
        return any(block.key in self._keys for block in tensors.blocks(tensor))

    def _edges(self, obj: Any, shape: objects.Shape) -> Iterator[objects.Edge]:
        yield from self._reader.edges(obj, shape)
        if shape.kind is Kind.TENSOR:
            yield from tensors.hidden_edges(obj)
        elif shape.kind is Kind.ARRAY:
            yield "", tensors.array_blocks(obj)[1]
        elif shape.kind is Kind.CONTAINER:
            if objects.length(obj, shape) > _MAX_ELEMENTS:
                self.cut_short = True
                values = dict.values(obj) if shape.container is dict else shape.container.__iter__(obj)
                if id(self._goal) in map(id, values):
                    yield tree.EVERY, self._goal
            for key, value in objects.elements(obj, shape, _MAX_ELEMENTS):
                plain = (type(key) is int or (type(key) is str and len(key) <= 40)) and shape.container not in (
                    set,
                    frozenset,
                )
                yield f"[{key!r}]" if plain else tree.EVERY, value
                if not plain:
                    yield ".<key>", key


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
    return tree.render(tuple(reversed(labels)), nodes[::-1])


def _in_cycle(obj: object, search: _Search) -> bool:
    frontier, seen = deque(gc.get_referents(obj)), set(search.stops)
    while frontier and len(seen) < _MAX_OBJECTS:
        each = frontier.popleft()
        if each is obj:
            return True
        if id(each) not in seen and gc.is_tracked(each) and not is_a(each, (type, types.ModuleType)):
            seen.add(id(each))
            frontier.extend(gc.get_referents(each))
    return False
