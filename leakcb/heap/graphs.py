"""Looks into autograd graphs, within a budget that keeps them safe to free.

A node that Python has touched keeps its wrapper, and a long chain of those overflows the C stack when it is freed
(50,000 on an 8 MB stack, 5,000 on a thread's 512 kB). So the process touches at most `MAX_TOUCHED` living nodes,
and as many again in searches for rings.
"""

from __future__ import annotations

import heapq
import itertools
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from leakcb.heap import tensors
from leakcb.heap.objects import Reader, is_a
from leakcb.support import graph_marks, torch_private

MAX_TOUCHED = 2000
# Once memory has run out, the failed step's graph is worth more of the margin.
_MORE_AFTER_AN_ERROR = 2400
# Walks leave this part of the budget to `mark`, which needs one node at a time.
_KEPT_FOR_MARKS = 400
# So many nodes are checked for what they saved.
_STEP_NODES = 24
# A path between two arguments of a call is looked for among so many nodes.
_ANCESTRY_NODES = 400
# A leaf's gradient accumulator has a sequence number of at least this.
_ACCUMULATOR = 1 << 63
# Every lease refers to a counter, whose reference count tells how many there are, so no code runs when one is freed.
_COUNTER, _ASIDE = object(), object()


class _Lease:
    """Is stored on each node that has been touched, and is freed with it."""

    def __init__(self) -> None:
        self.counter: object = _COUNTER


class Head(NamedTuple):
    """Where a tensor's graph begins. It does not keep the graph alive."""

    alive: Callable[[], object]
    """Gives None once the node has been freed."""
    output: int
    number: int
    stack: graph_marks.Stack


class WayBack(NamedTuple):
    """Whether a graph leads to an earlier head."""

    is_found: bool
    is_direct: bool = False
    """Whether a node that was made after a given one uses that head itself."""
    is_spent: bool = False
    """Whether backward has freed a part of that head's graph."""
    is_complete: bool = True


def touched() -> int:
    # The module and this call have one reference each.
    return sys.getrefcount(_COUNTER) - 2


def touched_aside() -> int:
    return sys.getrefcount(_ASIDE) - 2


def set_aside(nodes: Iterable[Any], *, for_good: bool) -> None:
    """Leaked nodes would use up the budget. Those that a ring keeps are never freed, and need no count at all."""
    for node in nodes:
        if lease := node.metadata.get("leakcb"):
            lease.counter = None if for_good else _ASIDE


def room(more: int = 0) -> int:
    """How many more nodes a walk may touch."""
    return MAX_TOUCHED + more - _KEPT_FOR_MARKS - touched()


def witness(node: Any) -> Callable[[], object]:
    """Count the node as touched, and return what gives None once it has been freed."""
    if "leakcb" not in node.metadata:
        node.metadata["leakcb"] = _Lease()
    return weakref.ref(node.metadata["leakcb"])


def head_of(tensor: torch.Tensor) -> Any:
    """The tensor's node; after a write, that of its base, since torch would rebuild a view's own node or raise."""
    node = _grad_fn(_with_head(tensor))
    witness(node)
    return node


def parents_of(node: Any) -> list[tuple[Any, int]]:
    """The nodes that made its inputs, each with the number of that output."""
    parents = [(parent, output) for parent, output in node.next_functions if parent is not None]
    for parent, _ in parents:
        if torch_private.sequence_number(parent) < _ACCUMULATOR:  # An accumulator ends its chain.
            witness(parent)
    return parents


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor whose gradient an accumulator gathers."""
    return getattr(node, "variable", None) if torch_private.sequence_number(node) >= _ACCUMULATOR else None


def _grad_fn(tensor: torch.Tensor) -> Any:
    return torch.Tensor.grad_fn.__get__(tensor)  # type: ignore[union-attr]


def _with_head(tensor: torch.Tensor) -> torch.Tensor:
    has_own = torch_private.write_count(tensor) == 0 and _grad_fn(tensor) is not None
    return tensor if has_own else tensors.graph_owner(tensor)


class _GraphWalk:
    """Visits the oldest known node first, which leads straight down a chain. It follows none up to the `floor`."""

    def __init__(self, head: Any, most: int, *, skipped: Container[int] = (), floor: int = -1) -> None:
        self._most = most
        self._skipped = skipped
        self._floor = floor
        self._heap: list[tuple[int, int, Any]] = []
        self._seen: dict[int, Any] = {}
        self._order = itertools.count()
        self._push(head)

    @classmethod
    def of(cls, tensor: torch.Tensor, most: int, *, more: int = 0, **options: Any) -> _GraphWalk:
        """It stays within the process's budget."""
        most = min(most, room(more))
        return cls(head_of(tensor) if most > 0 and tensors.has_graph(tensor) else None, most, **options)

    def nodes(self) -> Iterator[tuple[int, Any]]:
        while self._heap and len(self._seen) < self._most:
            number, _, node = heapq.heappop(self._heap)
            for parent, _ in parents_of(node):
                self._push(parent)
            yield number, node

    @property
    def complete(self) -> bool:
        return self._most > 0 and not self._heap

    def _push(self, node: Any) -> None:
        if node is None or id(node) in self._seen or id(node) in self._skipped:
            return
        self._seen[id(node)] = node
        number = torch_private.sequence_number(node)
        if self._floor < number < _ACCUMULATOR:
            heapq.heappush(self._heap, (number, next(self._order), node))


def mark(tensor: torch.Tensor) -> Head | None:
    """Touch the newest node alone. None once the budget is used up."""
    if touched() >= MAX_TOUCHED:
        return None
    node = head_of(tensor)
    output = torch.Tensor.output_nr.__get__(_with_head(tensor))  # type: ignore[attr-defined]
    return Head(witness(node), output, torch_private.sequence_number(node), graph_marks.stack_of(node))


def way_back(tensor: torch.Tensor, earlier: Sequence[Head], newest_then: int, most: int) -> WayBack:
    """Look for one of the `earlier` heads in the tensor's graph. Nodes after `newest_then` belong to later steps."""
    wanted = {(id(head.alive()), head.output) for head in earlier}
    walk = _GraphWalk.of(tensor, most, floor=min(head.number for head in earlier))
    found = None
    for number, node in walk.nodes():
        for parent, output in parents_of(node):
            if (id(parent.metadata.get("leakcb")), output) in wanted:
                found = parent
                if number > newest_then:
                    return WayBack(True, is_direct=True, is_spent=_has_freed_nodes(found))
    if found is None:
        return WayBack(False, is_complete=walk.complete)
    return WayBack(True, is_spent=_has_freed_nodes(found))


def _has_freed_nodes(head: Any) -> bool:
    """The nearest nodes come first, since they include the step's own graph beside the chain."""
    nodes = [head]
    for node in nodes:
        if torch_private.is_freed(node):
            return True
        if len(nodes) < _STEP_NODES and touched() < MAX_TOUCHED:
            nodes += [parent for parent, _ in parents_of(node) if parent not in nodes]
    return False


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
    for key in graphed:
        ancestors = {other for other in keys[edges[key]] if other < key}
        if ages[key] < _ACCUMULATOR:
            walk = _GraphWalk(edges[key][0], min(_ANCESTRY_NODES, room()))
            for _, node in walk.nodes():
                ancestors.update(other for edge in node.next_functions for other in keys.get(edge, ()))
            if not walk.complete:
                ancestors.update(other for other, age in ages.items() if not ages[key] <= age < _ACCUMULATOR)
        found[key] = sorted(ancestors)
    return found


def is_spent(tensor: torch.Tensor) -> bool:
    """Whether backward has freed what the newest nodes of the graph saved."""
    nodes = _GraphWalk.of(tensors.graph_owner(tensor), _STEP_NODES).nodes()
    saved = [entry for _, node in nodes for entry in torch_private.saved_tensors(node) or ()]
    return bool(saved) and all(entry is None for entry in saved)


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
        walk = _GraphWalk.of(tensors.graph_owner(tensor), most, more=self._more, skipped=self._done)
        nodes = list(walk.nodes())
        self._done.update({id(node): node for _, node in nodes})
        return [self._operation(number, node) for number, node in nodes], walk.complete

    def _operation(self, number: int, node: Any) -> Operation:
        entries = torch_private.saved_tensors(node) or []
        # A custom function may keep tensors on its ctx.
        on_ctx = dict.values(self._reader.variables(node))
        parents = [parent for parent, _ in parents_of(node)]
        numbers = map(torch_private.sequence_number, parents)
        return Operation(
            number=number,
            name=type(node).__name__,
            saved=[each for each in (*entries, *on_ctx) if is_a(each, torch.Tensor)],
            leaves=[leaf for leaf in map(leaf_of, parents) if leaf is not None],
            inputs=[each for each in numbers if each < _ACCUMULATOR],
            packed=any(each is not None and not is_a(each, torch.Tensor) for each in entries),
        )
