"""A tensor whose autograd graph reaches back over many steps, as after `total += loss`.

Each inspection marks the tensor's present graph. If the marks of earlier inspections are still alive, it is a chain.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from leakcb.code import code_reading
from leakcb.code.holder_usage import HolderUsage
from leakcb.code.source import stored_value
from leakcb.detection.forecast import Forecaster
from leakcb.detection.growth import Growth
from leakcb.heap import graphs, tree
from leakcb.heap.tree import Path
from leakcb.leaks import thresholds, wording
from leakcb.leaks.holders import advising
from leakcb.leaks.inspection import Detection, Detector, Inspection
from leakcb.model.advice import Advice
from leakcb.model.evidence import ALWAYS_A_BUG, MAY_STOP, Evidence
from leakcb.model.findings import Location
from leakcb.model.gauges import HOST, Memory
from leakcb.model.position import Position
from leakcb.model.sizes import format_bytes

_MOST_MARKED = 16
# What one autograd node takes on the host once backward has freed its tensors, measured on torch 2.13.
_NODE_BYTES = 685
# A memory's growth is none of a chain's doing if the walks find this share of it in other holders.
_WALKED_SHARE = 0.9
# Where no code is seen to compute a variable from itself, its graph must reach back this many steps.
_LEAST_DEPTH = 3


class _Mark(NamedTuple):
    at: Position
    graph: Callable[[], object]
    """Gives None once the graph that the tensor had then is gone."""


@dataclass
class _Chain:
    """A path that has a graph, with marks on the graphs that it had at earlier inspections."""

    marks: list[_Mark] = field(default_factory=list)
    depth: graphs.GraphDepth = field(default_factory=lambda: graphs.GraphDepth(0, 0, spent=False))
    usage: HolderUsage = field(default_factory=HolderUsage)
    certain: Evidence | None = None
    """The evidence with which it was last shown to be a leak."""

    @property
    def carries(self) -> bool:
        """Whether the code computes the variable from itself."""
        return bool(self.usage.sites or self.usage.carried_at)


class Chains(Detector):
    """Reads graphs only while some memory grows, since a long chain of nodes that Python has read can crash it."""

    def __init__(self) -> None:
        self._known: dict[Path, _Chain] = {}

    def examine(self, inspection: Inspection) -> Detection:
        detection = Detection()
        lists = {each.path for group in inspection.groups if group.gains(tree.GRAPHS) for each in group.paths}
        present = _tensors_with_graphs(inspection, outside=lists)
        self._known = {path: chain for path, chain in self._known.items() if path in present or chain.certain}
        growth = _growth(inspection)
        long, earlier = {}, []
        for path, tensor in present.items():
            if growth and path not in self._known and len(self._known) < _MOST_MARKED:
                self._known[path] = _Chain()
            chain = self._known.get(path)
            if chain is None or not (growth or chain.certain):
                continue
            survivors = _mark(inspection.at, chain, tensor)
            detection.look_again |= survivors > 0 and not chain.certain
            if survivors >= (1 if inspection.urgent else 2) and growth:
                _read_once(inspection, path, chain, tensor)
                long[path] = chain
            elif chain.certain and _may_go_on(inspection, chain):
                earlier.append(chain.certain)

        carriers = _carriers(long, beside_lists=bool(lists))
        truncated = any(_truncates(chain.usage) for chain in long.values())
        for path in carriers:
            chain = long[path]
            evidence = _evidence(inspection, path, chain, growth, truncated=truncated, chains=len(carriers))
            if evidence.significant and evidence.behaviour.never_intended:
                chain.certain = evidence
            detection.evidence.append(evidence)
        detection.evidence += earlier
        return detection


def _tensors_with_graphs(inspection: Inspection, *, outside: set[Path]) -> dict[Path, torch.Tensor]:
    """Those in a growing list of graphs are left out, since the detector of holders tells of them."""
    return {
        path: node.graph
        for path, node in inspection.walk.top.descendants()
        if node.graph is not None and not any(path[:cut] in outside for cut in range(1, len(path)))
    }


def _mark(at: Position, chain: _Chain, tensor: torch.Tensor) -> int:
    """Mark the tensor's graph, and return how many earlier ones are still alive. That is 0 if the graph is not new."""
    alive = [mark for mark in chain.marks if mark.graph() is not None]
    # The oldest shows how far back the chain goes, and the latest that it is unbroken.
    chain.marks = alive if len(alive) <= 2 else [alive[0], alive[-1]]
    new = graphs.mark(tensor)
    if new is None:
        return 0
    chain.marks = [*chain.marks, _Mark(at, new)]
    return len(alive)


def _read_once(inspection: Inspection, path: Path, chain: _Chain, tensor: torch.Tensor) -> None:
    if not chain.depth.nodes:
        chain.depth = graphs.reach(tensor, max(1.0, _nodes_per_step(chain.marks[0].at, inspection.at)))
        chain.usage = code_reading.usage_of(inspection.program, path, inspection.walk.top.along(path))


def _may_go_on(inspection: Inspection, chain: _Chain) -> bool:
    """Whether a chain that was a leak has started again, as at each epoch, or can no longer be marked."""
    return not chain.marks or chain.marks[-1].at is inspection.at or inspection.final


def _carriers(long: dict[Path, _Chain], *, beside_lists: bool) -> list[Path]:
    """The variables that carry a chain from step to step. Others, such as a loss, only reach it through those."""
    ranked = sorted(long, key=lambda path: -long[path].depth.steps / long[path].depth.nodes)
    carriers = [path for path in ranked if long[path].carries]
    if not carriers and not beside_lists:
        carriers = [path for path in ranked if long[path].depth.steps >= _LEAST_DEPTH][:1]
    spent = [path for path in carriers if long[path].depth.spent]
    return spent or carriers[:1]


def _truncates(usage: HolderUsage) -> bool:
    return usage.detached or (usage.backpropagated and usage.joins)


def _evidence(
    inspection: Inspection, path: Path, chain: _Chain, growth: dict[Memory, Growth], *, truncated: bool, chains: int
) -> Evidence:
    """`chains` is how many share the growth."""
    at, first = inspection.at, chain.marks[0].at
    trains = at.train_step > first.train_step
    marked_steps = max(1, at.step - first.step)
    own = _beyond_walks(growth, first, at)
    rates = {memory: rate / chains for memory, rate in own.items()}
    rates = rates or {HOST: _NODE_BYTES * _nodes_per_step(first, at)}
    since = inspection.position_at(min(growth[memory].since for memory in own or growth))
    steps = max(1, at.step - since.step)

    # Truncated backpropagation keeps a chain on purpose, until its window ends.
    restarts = chain.usage.cleared and trains and not inspection.program.functions.mentions("retain_graph")
    may_be_window = not chain.depth.spent and (truncated or restarts or not chain.carries)
    outlasted = at.epoch - first.epoch > thresholds.EPOCHS_OUTLIVED or marked_steps > thresholds.LONGEST_WINDOW
    may_stop = may_be_window and not outlasted
    long_enough = steps >= thresholds.CHAIN_STEPS and marked_steps >= thresholds.CHAIN_STEPS // 2

    nodes = inspection.walk.top.along(path)
    where = _location(chain.usage)
    value = stored_value(where)
    if not trains and not chain.depth.spent:
        text = advising.no_grad(first, at)
    elif where and value and where.line in chain.usage.sums:
        text = wording.SUM
    else:
        text = wording.CHAIN
    return Evidence(
        keys=frozenset([repr(path)]),
        cause="autograd_graph",
        rates=rates,
        since=since,
        steps=steps,
        behaviour=MAY_STOP if may_stop else ALWAYS_A_BUG,
        significant=may_stop or long_enough or inspection.urgent,
        holder=tree.render(path, nodes),
        location=where,
        contents=f"a graph that spans the steps, about {format_bytes(max(rates.values()) * steps)}",
        advice=Advice(text, advising.as_typed(path, nodes, where.source if where else ""), value),
        trains=trains,
        unmeasured=True,
    )


def _beyond_walks(growth: dict[Memory, Growth], first: Position, at: Position) -> dict[Memory, float]:
    """Each memory's growth per step, less what the walks have found in other holders."""
    rates = {}
    for memory, each in growth.items():
        walked = max(0.0, at.change_since(first, memory.walked)) / max(1, at.step - first.step)
        if walked < _WALKED_SHARE * each.rate:
            rates[memory] = each.rate - walked
    return rates


def _location(usage: HolderUsage) -> Location | None:
    """A line that adds with `+=` is the likeliest."""
    lines = usage.keeping_graphs(usage.carried_at + usage.sites)
    if not lines:
        return None
    sums = [line for line in lines if line.line in usage.sums]
    return replace((sums or lines)[0], hint=len(lines) > 1)


def _nodes_per_step(first: Position, at: Position) -> float:
    return at.change_since(first, HOST.graph_nodes) / max(1, at.step - first.step)


def _growth(inspection: Inspection) -> dict[Memory, Growth]:
    """A chain grows where its graphs' tensors are until backward frees those, and on the host, where its nodes are."""
    found = {}
    for memory in inspection.memories:
        growth = inspection.curves.live_growth(memory)
        if not growth and inspection.urgent:
            growth = Forecaster(inspection.curves).recent_growth(memory)
        if growth:
            found[memory] = growth
    return found
