"""A tensor whose autograd graph reaches back over many steps, as after `total += loss`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from leakcb.code import code_reading
from leakcb.code.holder_usage import HolderUsage
from leakcb.detection.forecast import Forecaster
from leakcb.detection.growth import Growth
from leakcb.heap import graphs, tree
from leakcb.heap.tree import Path
from leakcb.leaks import thresholds
from leakcb.leaks.catalogue import advice as owners
from leakcb.leaks.holders.behaviour import NO_GRAD
from leakcb.leaks.holders.locator import stored_value
from leakcb.leaks.inspection import Detector, Inspection
from leakcb.model.evidence import Advice, Behaviour, Evidence, ExpectedEnd
from leakcb.model.gauges import HOST, Memory
from leakcb.model.position import Position
from leakcb.model.sizes import format_bytes

_CHAIN = Advice(
    "{name} is computed from its value in the step before, so the autograd graphs of all steps stay alive.",
    "Detach what goes into {name} (.item() or .detach()), or {name} itself between steps.",
)
_SUM = Advice(
    "Adding a tensor that has a grad_fn links its graph to {name}, step after step.",
    "Add {value}.detach() instead, or .item() for a single number.",
)
_MOST_MARKED = 16
# What one autograd node takes on the host once backward has freed its tensors, measured on torch 2.13.
_NODE_BYTES = 685
# A memory's growth is none of a chain's doing if the walks find this share of it in other holders.
_WALKED_SHARE = 0.9


@dataclass
class _Chain:
    """A path that has a graph, with marks on the graphs that it had at earlier inspections."""

    marks: list[tuple[Position, Callable[[], object]]] = field(default_factory=list)
    reach: graphs.GraphDepth = field(default_factory=lambda: graphs.GraphDepth(0, 0, spent=False))
    usage: HolderUsage = field(default_factory=HolderUsage)
    certain: Evidence | None = None

    @property
    def carries(self) -> bool:
        """Whether the code computes the variable from itself."""
        return bool(self.usage.sites or self.usage.carried_at)


class Chains(Detector):
    """Reads graphs only while some memory grows, since a long chain of nodes that Python has read can crash it."""

    def __init__(self) -> None:
        self._known: dict[Path, _Chain] = {}

    def examine(self, inspection: Inspection) -> list[Evidence]:
        lists = {
            each.path for group in inspection.groups if group.change.get(tree.GRAPHS, 0) > 0 for each in group.paths
        }
        present = {
            path: node.graph
            for path, node in inspection.walk.top.descendants()
            if node.graph is not None and not any(path[:cut] in lists for cut in range(1, len(path)))
        }
        self._known = {path: chain for path, chain in self._known.items() if path in present or chain.certain}
        earlier, long, growth = [], {}, _growth(inspection)
        for path, tensor in present.items():
            chain = self._known.get(path)
            if chain is None and growth and len(self._known) < _MOST_MARKED:
                chain = self._known[path] = _Chain()
            if chain is None or not (growth or chain.certain):
                continue
            if _extends(inspection, path, chain, tensor) and growth:
                long[path] = chain
            elif chain.certain and (not chain.marks or chain.marks[-1][0] is inspection.at or inspection.final):
                earlier.append(chain.certain)  # it starts again each epoch, or no more nodes may be marked
        # Other variables reach the same chain through the one that carries it.
        ranked = sorted(long, key=lambda path: -long[path].reach.steps / long[path].reach.nodes)
        carriers = [path for path in ranked if long[path].carries]
        carriers = carriers or [path for path in ranked if long[path].reach.steps >= 3 and not lists][:1]
        carriers = [path for path in carriers if long[path].reach.spent] or carriers[:1]
        usages = [chain.usage for chain in long.values()]
        truncated = any(usage.detached or (usage.backpropagated and usage.joins) for usage in usages)
        return [
            _evidence(inspection, path, long[path], growth, truncated, len(carriers)) for path in carriers
        ] + earlier


def _extends(inspection: Inspection, path: Path, chain: _Chain, tensor: torch.Tensor) -> bool:
    """Whether the path has a new graph again, while those of the last two inspections are still alive."""
    at, alive = inspection.at, [mark for mark in chain.marks if mark[1]() is not None]
    new = graphs.mark(tensor)
    chain.marks = alive[:1] + alive[1:][-1:] + ([(at, new)] if new else [])
    inspection.pending |= new is not None and not chain.certain and bool(alive)
    if new is None or len(alive) < (1 if inspection.urgent else 2):
        return False
    if not chain.reach.nodes:
        chain.reach = graphs.reach(tensor, max(1.0, _nodes_per_step(alive[0][0], at)))
        chain.usage = code_reading.usage_of(inspection, path, inspection.walk.top.along(path))
    return True


def _evidence(
    inspection: Inspection, path: Path, chain: _Chain, growth: dict[Memory, Growth], truncated: bool, chains: int
) -> Evidence:
    """`chains` is how many share the growth."""
    nodes, usage, at, first = inspection.walk.top.along(path), chain.usage, inspection.at, chain.marks[0][0]
    marked_steps, trains = max(1, at.step - first.step), at.train_step > first.train_step
    walked = {memory: max(0.0, at.change_since(first, memory.walked)) / marked_steps for memory in growth}
    own = {memory: each for memory, each in growth.items() if walked[memory] < _WALKED_SHARE * each.rate}
    rates = {memory: (each.rate - walked[memory]) / chains for memory, each in own.items()}
    rates = rates or {HOST: _NODE_BYTES * _nodes_per_step(first, at)}
    since = inspection.position_at(min(each.since for each in (own or growth).values()))
    steps = max(1, at.step - since.step)
    lines = code_reading.keeping_graphs(usage.carried_at + usage.sites)
    where = replace(min(lines, key=lambda line: line.line not in usage.sums), hint=len(lines) > 1) if lines else None
    value = stored_value(where)
    advice = _SUM if where and value and where.line in usage.sums else _CHAIN
    advice = advice if trains or chain.reach.spent else owners.for_graphs(NO_GRAD, first, at)
    # Truncated backpropagation keeps a chain on purpose, until its window ends.
    restarts = usage.cleared and trains and not inspection.code.mentions("retain_graph")
    outlasted = at.epoch - first.epoch > thresholds.EPOCHS_OUTLIVED or marked_steps > thresholds.LONGEST_WINDOW
    excused = not chain.reach.spent and (truncated or restarts or not chain.carries) and not outlasted
    long_enough = steps >= thresholds.CHAIN_STEPS and marked_steps >= thresholds.CHAIN_STEPS // 2
    evidence = Evidence(
        frozenset([repr(path)]),
        "autograd_graph",
        rates,
        since,
        steps,
        Behaviour(expected_end=ExpectedEnd()) if excused else Behaviour(never_intended=True),
        significant=excused or long_enough or inspection.urgent,
        holder=tree.render(path, nodes),
        location=where,
        contents=f"a graph that spans the steps, about {format_bytes(max(rates.values()) * steps)}",
        advice=advice.about(owners.typed(path, nodes, where.source if where else ""), value),
        trains=trains,
        unmeasured=True,
    )
    if evidence.significant and not excused:
        chain.certain = evidence
    return evidence


def _nodes_per_step(first: Position, at: Position) -> float:
    return at.change_since(first, HOST.graph_nodes) / max(1, at.step - first.step)


def _growth(inspection: Inspection) -> dict[Memory, Growth]:
    """A chain grows where its graphs' tensors are until backward frees those, and on the host, where its nodes are."""
    curves, found = inspection.curves, {}
    for memory in inspection.memories:
        growth = curves.live_growth(memory) or (Forecaster(curves).recent_growth(memory) if inspection.urgent else None)
        if growth:
            found[memory] = growth
    return found
