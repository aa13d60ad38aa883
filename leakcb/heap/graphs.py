"""Looks into autograd graphs, within a budget that keeps them safe to free.

A node that Python has touched keeps its wrapper, and a long chain of those overflows the C stack when it is freed
(50,000 on an 8 MB stack, 5,000 on a thread's 512 kB). So the process touches at most `MAX_TOUCHED` living nodes.
"""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from leakcb.heap import tensors
from leakcb.heap.objects import Reader, is_a
from leakcb.support import torch_private

MAX_TOUCHED = 2000
# Once memory has run out, the failed step's graph is worth more of the margin.
_MORE_AFTER_AN_ERROR = 2400
# Walks leave this part of the budget to `mark`, which needs one node at a time.
_KEPT_FOR_MARKS = 400
# A walk touches so many nodes to tell whether a graph is old, to follow it back, and to check one step of it.
_FIRST_NODES = 48
_CHAIN_NODES = 160
_STEP_NODES = 24
# A path between two arguments of a call is looked for among so many nodes.
_ANCESTRY_NODES = 400
# A leaf's gradient accumulator has a sequence number of at least this.
_ACCUMULATOR = 1 << 63


class _Lease:
    """Is stored on the oldest node of a walk, and returns the walk's nodes to the budget when that node is freed."""

    touched = 0

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        _Lease.touched += nodes

    def __del__(self) -> None:
        type(self).touched -= self.nodes


@dataclass(frozen=True)
class GraphDepth:
    """How far back a graph goes."""

    steps: int
    """How many different steps made the nodes that were seen."""
    nodes: int
    spent: bool
    """Backward has been through the older steps already, so no later backward can need them."""


class _GraphWalk:
    """Visits the oldest known node first, which leads straight down a chain."""

    def __init__(
        self, tensor: torch.Tensor, allowance: int, *, more: int = 0, skipped: Container[int] = (), head: Any = None
    ) -> None:
        self._allowance = min(allowance, MAX_TOUCHED + more - _KEPT_FOR_MARKS - _Lease.touched)
        self._skipped = skipped
        self._heap: list[tuple[int, int, Any]] = []
        self._seen: dict[int, Any] = {}
        self._order = itertools.count()
        self._floor = -1
        """Nodes up to this number are not followed."""
        self._oldest_number = _ACCUMULATOR
        self._oldest: Any = None
        if self._allowance > 0:
            self._push(head or _head(tensor))

    def __enter__(self) -> _GraphWalk:
        return self

    def __exit__(self, *_: object) -> None:
        if self._oldest is not None:
            # The same graph, walked again, touches the same nodes.
            earlier = self._oldest.metadata.pop("leakcb", None)
            self._oldest.metadata["leakcb"] = _Lease(max(len(self._seen), earlier.nodes if earlier else 0))

    def nodes(self, most: int) -> Iterator[tuple[int, Any]]:
        """Go on until `most` nodes have been touched in all."""
        while self._heap and len(self._seen) < min(most, self._allowance):
            number, _, node = heapq.heappop(self._heap)
            for parent, _ in node.next_functions:
                self._push(parent)
            yield number, node

    def side_branch(self, older_than: int) -> Iterator[Any]:
        """Leave the chain for the oldest step's own graph."""
        self._floor = self._oldest_number
        self._heap = sorted(entry for entry in self._heap if self._floor < entry[0] < older_than)
        return (node for _, node in self.nodes(len(self._seen) + _STEP_NODES))

    @property
    def complete(self) -> bool:
        return self._allowance > 0 and not self._heap

    def _push(self, node: Any) -> None:
        if node is None or id(node) in self._seen or id(node) in self._skipped:
            return
        self._seen[id(node)] = node
        number = torch_private.sequence_number(node)
        if number < self._oldest_number:
            self._oldest_number = number
            self._oldest = node
        if self._floor < number < _ACCUMULATOR:
            heapq.heappush(self._heap, (number, next(self._order), node))


def mark(tensor: torch.Tensor) -> Callable[[], object] | None:
    """Touch the newest node alone, and return what tells whether it is still alive. None if it has a mark already."""
    node = _head(tensor) if _Lease.touched < MAX_TOUCHED else None
    if node is None or "leakcb mark" in node.metadata:
        return None
    lease = node.metadata["leakcb mark"] = _Lease(1)
    return weakref.ref(lease)


def _head(tensor: torch.Tensor) -> Any:
    return torch.Tensor.grad_fn.__get__(tensors.graph_owner(tensor))  # type: ignore[union-attr]


def reach(tensor: torch.Tensor, nodes_per_step: float) -> GraphDepth:
    """How far back the tensor's graph goes, as far as the budget shows."""
    now = torch_private.next_sequence_number()
    with _GraphWalk(tensor, _CHAIN_NODES + _STEP_NODES) as walk:
        visited = list(walk.nodes(_FIRST_NODES))
        if not any(number < now - nodes_per_step for number, _ in visited):
            return GraphDepth(1, max(1, len(visited)), spent=False)
        visited += walk.nodes(_CHAIN_NODES)
        steps = len({(now - number) // nodes_per_step for number, _ in visited})
        before = int(now - 2 * nodes_per_step)
        old = [node for number, node in visited if number < before] + list(walk.side_branch(before))
        saved = list(filter(None, map(torch_private.saved_tensors, old)))
        freed = sum(all(entry is None for entry in entries) for entries in saved)
        return GraphDepth(steps, len(visited), spent=freed > len(saved) / 2)


def ancestry(graphed: Mapping[int, torch.Tensor]) -> dict[int, list[int]]:
    """For each of these tensors, which require grad, the keys of the others that it may have been computed from.

    A tensor that is there twice descends from its first entry. Where the budget ends a walk, any older tensor
    may lie beyond.
    """
    edges = {key: tuple(get_gradient_edge(tensor))[:2] for key, tensor in graphed.items()}
    keys: dict[Any, list[int]] = {}
    for key, edge in edges.items():
        keys.setdefault(edge, []).append(key)
    ages = {key: torch_private.sequence_number(edge[0]) for key, edge in edges.items()}
    found: dict[int, list[int]] = {}
    for key, tensor in graphed.items():
        ancestors = {other for other in keys[edges[key]] if other < key}
        if ages[key] < _ACCUMULATOR:
            with _GraphWalk(tensor, _ANCESTRY_NODES, head=edges[key][0]) as walk:
                for _, node in walk.nodes(_ANCESTRY_NODES):
                    ancestors.update(other for edge in node.next_functions for other in keys.get(edge, ()))
                if not walk.complete:
                    ancestors.update(other for other, age in ages.items() if not ages[key] <= age < _ACCUMULATOR)
        found[key] = sorted(ancestors)
    return found


def is_spent(tensor: torch.Tensor) -> bool:
    """Whether backward has freed what the newest nodes of the graph saved."""
    saved = _saved_by_newest_nodes(tensor)
    return bool(saved) and all(entry is None for entry in saved)


def saves_itself(tensor: torch.Tensor) -> bool:
    """Whether a pack hook has left the tensor itself in its own node, alone or in a tuple."""
    saved = _saved_by_newest_nodes(tensor)
    in_tuples = [each for entry in saved if type(entry) is tuple for each in entry]
    return any(each is tensor for each in saved + in_tuples)


def _saved_by_newest_nodes(tensor: torch.Tensor) -> list[Any]:
    with _GraphWalk(tensor, _STEP_NODES) as walk:
        return [entry for _, node in walk.nodes(_STEP_NODES) for entry in torch_private.saved_tensors(node) or ()]


def leaves_of(tensor: torch.Tensor, most: int = MAX_TOUCHED) -> list[torch.Tensor]:
    """The parameters that a graph keeps alive, even after backward, as far as the budget shows."""
    operations, _ = Follower().follow(tensor, most)
    return [leaf for operation in operations for leaf in operation.leaves]


class Operation(NamedTuple):
    """One node of a graph."""

    number: int
    """Rises in the order in which one thread ran its operations."""
    name: str
    saved: list[torch.Tensor]
    leaves: list[torch.Tensor]
    """The inputs that gradients are gathered for, such as parameters."""
    inputs: list[int]
    """The numbers of the operations that made its other inputs."""
    packed: bool
    """Whether a hook has put something else in a saved tensor's place, as checkpointing does."""


class Follower:
    """Goes through graphs that may share nodes, and gives each node once. Drop it before the graphs are freed."""

    def __init__(self, *, after_error: bool = False) -> None:
        self._more = _MORE_AFTER_AN_ERROR if after_error else 0
        self._reader = Reader()
        self._done: dict[int, Any] = {}

    def follow(self, tensor: torch.Tensor, most: int = MAX_TOUCHED * 2) -> tuple[list[Operation], bool]:
        """The operations that no earlier call gave, and whether that is all of them."""
        with _GraphWalk(tensor, most, more=self._more, skipped=self._done) as walk:
            nodes = list(walk.nodes(most))
            self._done.update({id(node): node for _, node in nodes})
            return [self._operation(number, node) for number, node in nodes], walk.complete

    def _operation(self, number: int, node: Any) -> Operation:
        entries = torch_private.saved_tensors(node) or []
        # A custom function may keep tensors on its ctx.
        on_ctx = dict.values(self._reader.variables(node))
        leaves, inputs = [], []
        for parent, _ in node.next_functions:
            if parent is None:
                continue
            parents_number = torch_private.sequence_number(parent)
            if parents_number < _ACCUMULATOR:
                inputs.append(parents_number)
            elif hasattr(parent, "variable"):
                leaves.append(parent.variable)
        return Operation(
            number=number,
            name=type(node).__name__,
            saved=[each for each in (*entries, *on_ctx) if is_a(each, torch.Tensor)],
            leaves=leaves,
            inputs=inputs,
            packed=any(each is not None and not is_a(each, torch.Tensor) for each in entries),
        )
