"""Live memory in tensors and NumPy arrays, by holder and device."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from leakcb.heap import graphs, tracked, tree
from leakcb.heap.objects import is_a
from leakcb.heap.roots import Name, Roots, find_roots
from leakcb.heap.tree import Node, Path
from leakcb.heap.walk import Walk, paused
from leakcb.model.tables import Table, holders_table
from leakcb.support import torch_private

# A record lists only the largest holders, and skips the paths below this share of all tensor memory.
_RECORDED_ROWS = 12
_MIN_RECORDED_SHARE = 1 / 2000
# A census that the user asked for counts a few thousand elements exactly; one taken during a run must be brief.
_THOROUGH: dict[str, Any] = {"samples": 5000, "effort": 80_000, "seconds": 0.5}
_QUICK: dict[str, Any] = {"seconds": 0.2}
# The graphs share out a number of nodes that stays within `graphs.MAX_TOUCHED`.
_GRAPH_NODES = 1200
_MIN_NODES_PER_GRAPH = 40
_MAX_HOLDERS_OF_GRAPHS = 50
_MAX_LOOSE = 30_000
_NOWHERE = "(no variable found)"


@dataclass(frozen=True)
class Row:
    """`kind` is `parameters`, `gradients`, `optimizer state`, `graph`, `tensors` or `arrays`.

    `tensors` counts storages.
    """

    holder: str
    device: str
    kind: str
    tensors: int
    bytes: int


@dataclass(frozen=True, repr=False)
class Census:
    """Prints as a table; `after - before` gives what changed. `notes` says where figures are estimates."""

    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    @property
    def total_bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    def __sub__(self, before: Census) -> Census:
        if not isinstance(before, Census):
            return NotImplemented
        gone = (Row(row.holder, row.device, row.kind, -row.tensors, -row.bytes) for row in before.rows)
        return Census(summed([*self.rows, *gone]), tuple(dict.fromkeys(self.notes + before.notes)))

    def __repr__(self) -> str:
        return "\n".join(self._table().lines())

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        return holders_table([vars(row) for row in self.rows], self.notes)


def census() -> Census:
    """Return the memory in live tensors and NumPy arrays by holder and device, with each storage counted once.

    Containers with more than a few thousand elements are sampled, and the result's `notes` then say so.
    """
    return take_census()


def take_census(
    seeds: Mapping[str, object] | None = None, error: BaseException | None = None, *, thorough: bool = True
) -> Census:
    with paused():
        walk = Walk(find_roots(seeds, error), **(_THOROUGH if thorough else _QUICK))
        notes = []
        if walk.sampled_tensors:
            notes.append("Large containers were sampled, so their sizes are estimates.")
        if walk.cut_short:
            notes.append("The walk was cut short, so some holders are missing.")
        complete, sampled = _add_graphs(walk)
        if not complete:
            notes.append("Graphs were followed only in part, so they hold more than is shown.")
        if thorough and not notes:
            _add_loose(walk, in_graphs=not sampled)
        if sampled:
            notes.append("Some graphs stand for the others in their list, so their size is an estimate.")
        return Census(summed(_rows(walk)), tuple(notes))


def sizes_with_graphs(roots: Roots) -> Node:
    """The tree of a thorough walk, with what its graphs have saved. Use under `paused()`."""
    walk = Walk(roots, **_THOROUGH)
    _add_graphs(walk)
    walk.top.sum_up()
    return walk.top


def largest_holders(walk: Walk, in_graphs: list[tuple[str, str, float]]) -> list[dict[str, object]]:
    """`in_graphs` has the holder, device and bytes of graphs that are known to grow; a walk does not follow those."""
    rows = [Row(holder, device, tree.GRAPH, 0, round(size)) for holder, device, size in in_graphs]
    rows += _rows(walk, least=tree.data_bytes(walk.top.total) * _MIN_RECORDED_SHARE)
    return [asdict(row) for row in summed(rows)[:_RECORDED_ROWS]]


def summed(rows: Iterable[Row]) -> tuple[Row, ...]:
    """One row for each holder, device and kind, the largest first."""
    counts: Counter[tuple[str, str, str]] = Counter()
    sizes = counts.copy()
    for row in rows:
        key = (row.holder, row.device, row.kind)
        counts[key] += row.tensors
        sizes[key] += row.bytes
    merged = (Row(*key, counts[key], size) for key, size in sizes.items() if size or counts[key])
    return tuple(sorted(merged, key=lambda row: -abs(row.bytes)))


def _add_graphs(walk: Walk) -> tuple[bool, bool]:
    """Return whether each graph that was begun was followed to its end, and whether some stand for others."""
    holders = [node for _, node in walk.top.descendants() if node.graphs]
    complete = len(holders) <= _MAX_HOLDERS_OF_GRAPHS
    sampled = False
    follower = graphs.Follower()
    for node in holders[:_MAX_HOLDERS_OF_GRAPHS]:
        nodes_left = max(_MIN_NODES_PER_GRAPH, _GRAPH_NODES // len(holders))
        # What the graphs share is counted with the first, so only the others stand for those not followed.
        first, rest = Node(), Node()
        lengths: list[int] = []
        for head in node.graphs:
            if nodes_left < max(lengths[1:], default=nodes_left):  # Another graph like these would not fit.
                break
            operations, is_whole = follower.follow(head, max(nodes_left, _MIN_NODES_PER_GRAPH))
            saved = (tensor for operation in operations for tensor in operation.saved)
            walk.sizing.count_storages(saved, rest if lengths else first, tree.GRAPH)
            lengths.append(len(operations))
            nodes_left -= len(operations)
            complete &= is_whole
        count = node.own[tree.GRAPHS]
        node.absorb(first, 1)
        node.absorb(rest, (count - 1) / max(1, len(lengths) - 1))
        sampled |= len(lengths) < round(count)
    return complete, sampled


def _add_loose(walk: Walk, *, in_graphs: bool) -> None:
    """Add the tensors in garbage cycles, in libraries' globals, or that only native code holds.

    Without `in_graphs`, those that a graph may have saved are left out, since an estimate has them already.
    """
    newest = tracked.instances(tracked.newest_objects(), torch.Tensor)[-_MAX_LOOSE:]
    loose = [tensor for tensor in newest if not walk.reached(tensor)]
    if not in_graphs:
        loose = [tensor for tensor in loose if torch_private.tensor_use_count(tensor) == 1]
    walk.sizing.count_storages(loose, walk.top.child(Name(_NOWHERE)), tree.TENSORS)


def _rows(walk: Walk, least: float = 0) -> Iterator[Row]:
    """Below the variables, it skips the paths that have fewer than `least` bytes of data."""
    pending: deque[Path] = deque((name,) for name in walk.top.children)
    while pending:
        path = pending.popleft()
        nodes = walk.top.along(path)
        own = nodes[-1].own
        for device, role in filter(tree.is_data_key, own):
            if size := own[device, role]:
                length = _holder_length(nodes, role)
                holder = tree.render(path[:length], nodes[:length])
                yield Row(holder, device, role, round(own[device, role, tree.TENSORS]), round(size))
        for label, child in nodes[-1].children.items():
            if tree.data_bytes(child.total) >= least:
                pending.append((*path, label))


def _holder_length(nodes: list[Node], role: str) -> int:
    """A model's and an optimizer's own tensors go under its name, not one by one, so their path ends there."""
    if role in tree.STATE:
        owner = torch.optim.Optimizer if role == tree.OPTIMIZER else torch.nn.Module
        for length, node in enumerate(nodes, 1):
            if is_a(node.example, owner):
                return length
    return len(nodes)
