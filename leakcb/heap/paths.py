"""Searches for the paths that lead to certain objects, shortest first.

The caller owns the queue: it takes each object from `visit`, and adds those of `steps_from` that it wants followed.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from leakcb.heap import references, tensors
from leakcb.heap.effort import Traversal
from leakcb.heap.objects import Kind
from leakcb.heap.roots import Name
from leakcb.heap.tree import Node, Path

_WITHOUT_REFERENCES = (Kind.ATOM, Kind.BUFFER)


class PathStep(NamedTuple):
    """An object and the reference that led to it. It must not outlive the pause in which it was made."""

    obj: Any
    label: Any = ""
    before: PathStep | None = None
    library_hops: int = 0
    note: Any = None
    """The caller's own, which is passed on to the steps that follow."""

    def from_root(self) -> list[PathStep]:
        steps = [self]
        while before := steps[-1].before:
            steps.append(before)
        return steps[::-1]


def first_steps(roots: Iterable[tuple[Name, Any]], note: Any = None) -> deque[PathStep]:
    return deque(PathStep(value, name, note=note) for name, value in roots)


def as_path(steps: list[PathStep]) -> tuple[Path, list[Node]]:
    """The labels and the nodes that `tree.render` takes."""
    named = [step for step in steps if step.label]
    nodes = [Node(step.obj, step.before and step.before.obj) for step in named]
    return tuple(step.label for step in named), nodes


class PathSearch(Traversal):
    """Use under `paused()`. `goals` are ids, and `elements` is about the most that it reads of one container."""

    def __init__(
        self, goals: Collection[int] = (), *, effort: int, seconds: float = math.inf, elements: int = 512
    ) -> None:
        super().__init__(effort, seconds)
        self.goals = goals
        self._elements = elements

    def visit(self, queue: deque[PathStep], extra_for_roots: float = 0) -> Iterator[PathStep]:
        """Give each object once, until the queue is empty or a limit is reached. Roots may have extra seconds."""
        while queue:
            if self.effort <= len(queue) or not self.has_time(0 if queue[0].before else extra_for_roots):
                self.cut_short = True
                return
            step = queue.popleft()
            if self._is_new(step.obj):
                self.visited[id(step.obj)] = (step.obj, None)
                self.effort -= 1
                yield step

    def steps_from(self, step: PathStep) -> list[PathStep]:
        """The steps to the goals and to the new objects that this one refers to."""
        obj = step.obj
        layout = self.reader.layout(obj)
        edges = references.edges(self.reader, obj, layout)
        if layout.kind is Kind.CONTAINER:
            edges += references.indexed_elements(obj, layout, self._elements)
        elif layout.kind is Kind.ARRAY:
            edges.append(("", tensors.array_owner(obj)))
        hops = references.library_hops(obj, layout, step.library_hops)
        return [
            PathStep(value, label, step, hops, step.note)
            for label, value in edges
            if id(value) in self.goals or self._is_new(value)
        ]

    def _is_new(self, obj: object) -> bool:
        if id(obj) in self.visited:
            return False
        layout = self.reader.layout(obj)
        return layout.kind not in _WITHOUT_REFERENCES and not references.is_boundary(obj, layout)
