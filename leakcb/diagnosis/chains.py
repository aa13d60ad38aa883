"""Finds a tensor whose autograd graph reaches back over many steps, as after `total += loss`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from leakcb.detection.series import Position
from leakcb.detection.trend import Growth
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.holder_groups import HolderGroup
from leakcb.diagnosis.holders import Holders
from leakcb.diagnosis.suspects import Inspection, Suspect, gauge_change, live_gauges, merge
from leakcb.heap import graphs, tree
from leakcb.heap.tree import Path
from leakcb.model.sizes import format_bytes
from leakcb.usage import code_reading
from leakcb.usage.holder_usage import HolderUsage

_MAX_MARKED = 16
_LEAST_STEPS = 32
_LONGEST_WINDOW = 2048
# What one autograd node takes on the host once backward has freed its tensors, measured on torch 2.13.
_NODE_BYTES = 685


@dataclass
class _Chain:
    """A path that has a graph, with marks on the graphs that it had at earlier looks."""

    marks: list[tuple[Position, Callable[[], object]]] = field(default_factory=list)
    reach: graphs.Reach | None = None
    intent: HolderUsage = field(default_factory=HolderUsage)
    told: Suspect | None = None

    @property
    def carries(self) -> bool:
        return bool(self.intent.sites or self.intent.carried_at)

    @property
    def spent(self) -> bool:
        return self.reach is not None and self.reach.spent


class Chains:
    def __init__(self, holders: Holders) -> None:
        self._holders = holders
        self._known: dict[Path, _Chain] = {}

    def suspects(self, look: Inspection, piles: list[HolderGroup]) -> list[Suspect]:
        inside = {grower.path for pile in piles if pile.change.get(tree.GRAPHS, 0) > 0 for grower in pile.growers}
        present = {
            path: node.graph
            for path, node in look.walk.top.descendants()
            if node.graph is not None and not any(path[:cut] in inside for cut in range(1, len(path)))
        }
        self._known = {path: chain for path, chain in self._known.items() if path in present or chain.told}
        found, long, growth = [], {}, _growth(look)
        for path, tensor in present.items():
            chain = self._known.get(path)
            # Graphs are touched only under suspicion.
            if chain is None and growth and len(self._known) < _MAX_MARKED:
                chain = self._known[path] = _Chain()
            if chain is None or not (growth or chain.told):
                continue
            if self._extends(look, path, chain, tensor) and growth:
                long[path] = chain
            elif chain.told and (not chain.marks or chain.marks[-1][0] is look.at or look.final):
                found.append(chain.told)  # it starts again each epoch, or the budget for marks is used up
        # Other variables reach the same chain through the one that carries it.
        reaches = {path: reach for path, chain in long.items() if (reach := chain.reach)}
        ranked = sorted(reaches, key=lambda path: -reaches[path].steps / reaches[path].nodes)
        carriers = [path for path in ranked if long[path].carries]
        carriers = carriers or [path for path in ranked if reaches[path].steps >= 3 and not inside][:1]
        carriers = [path for path in carriers if long[path].spent] or carriers[:1]
        truncated = any(chain.intent.detached or _sums_for_backward(chain.intent) for chain in long.values())
        new = [self._suspect(look, path, long[path], growth, truncated) for path in carriers]
        for suspect in new:
            suspect.rate, suspect.size = suspect.rate / len(new), suspect.size / len(new)
            suspect.elsewhere = {memory: rate / len(new) for memory, rate in suspect.elsewhere.items()}
        return merge(new + found)

    def _extends(self, look: Inspection, path: Path, chain: _Chain, tensor: torch.Tensor) -> bool:
        """Whether the path has a new graph again, while those of the last two looks are still alive."""
        alive = [mark for mark in chain.marks if mark[1]() is not None]
        new = graphs.mark(tensor)
        chain.marks = alive[:1] + alive[1:][-1:] + ([(look.at, new)] if new else [])
        look.pending |= new is not None and not chain.told and bool(alive)
        if new is None or len(alive) < (1 if look.urgent else 2):
            return False
        if chain.reach is None:
            first = alive[0][0]
            nodes = gauge_change(first, look.at, "graph_nodes") / max(1, look.at.step - first.step)
            chain.reach = graphs.reach(tensor, max(1.0, nodes))
            chain.intent = code_reading.intent_of(look, path, look.walk.top.along(path), set(), None)
        return True

    def _suspect(
        self, look: Inspection, path: Path, chain: _Chain, growth: dict[str, Growth], truncated: bool
    ) -> Suspect:
        nodes, intent, at, first = look.walk.top.along(path), chain.intent, look.at, chain.marks[0][0]
        holder = tree.render(path, nodes)
        trains = at.train_step > first.train_step
        lines = code_reading.keeping_graphs(intent.carried_at + intent.sites)
        where = replace(min(lines, key=lambda line: "+=" not in line.source), hint=len(lines) > 1) if lines else None
        rates = _rates(look, first, growth)
        since = look.moment_at(min(each.since for memory, each in growth.items() if memory in rates or not rates))
        suspect = Suspect(frozenset([repr(path)]), "leak", "autograd_graph", "host", 0, 0, since)
        steps = max(1, at.step - since.step)
        rates = rates or {"host": _NODE_BYTES * gauge_change(first, at, "graph_nodes") / max(1, at.step - first.step)}
        suspect.occupy({memory: rate * steps for memory, rate in rates.items()}, steps, look.curves)
        name, source = code_reading.short_name(path, nodes), where.source if where else ""
        suspect.explanation, suspect.fix = advise("chain" if trains or chain.spent else "no_grad", name, source)
        suspect.contents = f"a graph that spans the steps, about {format_bytes(suspect.size)}"
        suspect.holder, suspect.location, suspect.trains, suspect.unmeasured = holder, where, trains, True
        # Truncated backpropagation keeps a chain on purpose, until its window ends.
        restarts = intent.cleared and trains and not look.sources.mention("retain_graph")
        outlasted = at.epoch - first.epoch > 2 or at.step - first.step > _LONGEST_WINDOW
        if self._holders.ignores(holder):
            suspect.verdict = "harmless"
        elif not chain.spent and (truncated or restarts or not chain.carries) and not outlasted:
            suspect.verdict = "waiting"
        elif not look.urgent and (at.step - since.step < _LEAST_STEPS or at.step - first.step < _LEAST_STEPS // 2):
            suspect.verdict = "harmless"
        else:
            chain.told = suspect
        return suspect


def _sums_for_backward(intent: HolderUsage) -> bool:
    return intent.backpropagated and intent.joins


def _growth(look: Inspection) -> dict[str, Growth]:
    """A chain grows where its graphs' tensors are until backward frees those, and on the host, where its nodes are."""
    found = {}
    for memory in look.curves.memories():
        growths = [*map(look.curves.growth, live_gauges(memory)), look.urgent and look.curves.recent_growth(memory)]
        if memory != "shm" and (growth := next(filter(None, growths), None)):
            found[memory] = growth
    return found


def _rates(look: Inspection, first: Position, growth: dict[str, Growth]) -> dict[str, float]:
    """Each memory's growth, less what the walks since `first` have seen arrive in other holders."""
    steps = max(1, look.at.step - first.step)
    walked = {memory: max(0.0, gauge_change(first, look.at, f"{memory}/walked")) / steps for memory in growth}
    return {memory: each.rate - walked[memory] for memory, each in growth.items() if walked[memory] < 0.9 * each.rate}
