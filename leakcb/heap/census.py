"""Live memory in tensors and NumPy arrays, by holder and device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from leakcb.heap import graphs, search, tensors, tree
from leakcb.heap.objects import is_a
from leakcb.heap.roots import Name, find_roots
from leakcb.heap.tree import Node, Path
from leakcb.heap.walk import Walk, paused
from leakcb.model.tables import Table, holders_table
from leakcb.support import torch_private

# A record lists only the largest holders, and skips the paths below this share of all tensor memory.
_RECORDED_ROWS, _MIN_RECORDED_SHARE = 12, 1 / 2000
# A census that the user asked for counts a few thousand elements exactly; one taken during a run must be brief.
_THOROUGH: dict[str, Any] = {"samples": 5000, "effort": 80_000, "seconds": 0.5}
_QUICK: dict[str, Any] = {"seconds": 0.2}
# The graphs share out a number of nodes that stays within `graphs.MAX_TOUCHED`.
_GRAPH_NODES, _MIN_NODES_PER_GRAPH, _MAX_GRAPHS = 1200, 40, 50
_GRAPHS_PER_PATH = 64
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
        roots = find_roots(seeds, error)
        walk = _CensusWalk(roots, **(_THOROUGH if thorough else _QUICK))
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


def largest_holders(walk: Walk, in_graphs: list[tuple[str, str, float]]) -> list[dict[str, object]]:
    """`in_graphs` has the holder, device and bytes of graphs that are known to grow; a walk does not follow those."""
    rows = [Row(holder, device, tree.GRAPH, 0, round(size)) for holder, device, size in in_graphs]
    rows += _rows(walk, least=tree.data_bytes(walk.top.total) * _MIN_RECORDED_SHARE)
    return [asdict(row) for row in summed(rows)[:_RECORDED_ROWS]]


class _CensusWalk(Walk):
    """Keeps several of each path's graphs, since one alone does not show what they share."""

    def _count_tensor(self, tensor: torch.Tensor, node: Node, role: str) -> None:
        super()._count_tensor(tensor, node, role)
        if node.graph is tensor and len(node.graphs) < _GRAPHS_PER_PATH:
            node.graphs += (tensor,)


def _add_graphs(walk: Walk) -> tuple[bool, bool]:
    """Return whether each graph that was begun was followed to its end, and whether some stand for others."""
    holders = [node for _, node in walk.top.descendants() if node.graphs]
    complete, sampled, follower = len(holders) <= _MAX_GRAPHS, False, graphs.Follower()
    for node in holders[:_MAX_GRAPHS]:
        left = max(_MIN_NODES_PER_GRAPH, _GRAPH_NODES // len(holders))
        first, rest, done, most = Node(), Node(), 0, 0
        for head in node.graphs:
            if done > 1 and left < most:
                break
            operations, whole = follower.follow(head, max(left, _MIN_NODES_PER_GRAPH))
            for tensor in (tensor for operation in operations for tensor in operation.saved):
                for block in tensors.blocks(tensor):
                    walk.count_block(block, rest if done else first, tree.GRAPH)
            left, most = left - len(operations), max(most, len(operations) if done else 0)
            done, complete = done + 1, complete and whole
        # What the graphs share has been counted with the first, so only the others stand for those not followed.
        count = node.own[tree.GRAPHS]
        node.absorb(first, 1)
        node.absorb(rest, (count - 1) / max(1, done - 1))
        sampled |= done < round(count)
    return complete, sampled


def _add_loose(walk: Walk, *, in_graphs: bool) -> None:
    """Add the tensors in garbage cycles, in libraries' globals, or that only native code holds.

    Without `in_graphs`, those that a graph may have saved are left out, since an estimate has them already.
    """
    node = walk.top.children[Name(_NOWHERE)] = Node()
    for tensor in search.instances(search.newest_objects(), torch.Tensor)[-_MAX_LOOSE:]:
        if not walk.reached(tensor) and (in_graphs or torch_private.tensor_use_count(tensor) == 1):
            for block in tensors.blocks(tensor):
                walk.count_block(block, node, tree.TENSORS)


def _rows(walk: Walk, least: float = 0) -> Iterator[Row]:
    pending: list[tuple[Path, list[Node]]] = [((name,), [root]) for name, root in walk.top.children.items()]
    for path, nodes in pending:
        node = nodes[-1]
        for key, size in node.own.items():
            if type(key) is tuple and len(key) == 2 and size:
                # A model's and an optimizer's own tensors go under its name, not one by one.
                whole = torch.optim.Optimizer if key[1] == tree.OPTIMIZER else torch.nn.Module
                cuts = (i + 1 for i, each in enumerate(nodes) if key[1] in tree.STATE and is_a(each.example, whole))
                cut = next(cuts, len(nodes))
                count = node.own[(*key, tree.TENSORS)]
                yield Row(tree.render(path[:cut], nodes[:cut]), key[0], key[1], round(count), round(size))
        large = (item for item in node.children.items() if not least or tree.data_bytes(item[1].total) >= least)
        pending += [((*path, label), [*nodes, child]) for label, child in large]


def summed(rows: Iterable[Row]) -> tuple[Row, ...]:
    sums: dict[tuple[str, str, str], tuple[int, int]] = {}
    for row in rows:
        count, size = sums.get(key := (row.holder, row.device, row.kind), (0, 0))
        sums[key] = (count + row.tensors, size + row.bytes)
    merged = (Row(*key, *amounts) for key, amounts in sums.items() if any(amounts))
    return tuple(sorted(merged, key=lambda row: -abs(row.bytes)))
