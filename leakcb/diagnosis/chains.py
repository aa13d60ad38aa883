"""Finds a tensor whose autograd graph reaches back over many steps, as after `total += loss`."""

from __future__ import annotations

from dataclasses import dataclass

from leakcb.detection.series import Moment
from leakcb.detection.trend import Growth
from leakcb.diagnosis import code_reading, graphs, tensors, tree
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.holders import Holders, Pile, merge
from leakcb.diagnosis.intent import Intent
from leakcb.diagnosis.suspects import Look, Suspect, live_gauges
from leakcb.diagnosis.tree import Path
from leakcb.sizes import format_bytes

_MAX_PROBES = 16
_LEAST_STEPS = 32
_LONGEST_WINDOW = 2048


@dataclass
class _Chain:
    reach: graphs.Reach
    intent: Intent
    found: Moment

    @property
    def carries(self) -> bool:
        return bool(self.intent.sites or self.intent.carried_at)


class Chains:
    def __init__(self, holders: Holders) -> None:
        self._holders = holders
        self._known: dict[Path, _Chain] = {}
        self._previous: Moment | None = None

    def suspects(self, look: Look, piles: list[Pile]) -> list[Suspect]:
        previous, self._previous = self._previous, look.at
        top = look.walk.top
        inside = {grower.path for pile in piles if pile.change.get(tree.GRAPHS, 0) > 0 for grower in pile.growers}
        present = {
            path: node.graph
            for path, node in top.descendants()
            if node.graph is not None and not any(path[:cut] in inside for cut in range(1, len(path)))
        }
        if not look.final:
            self._known = {path: chain for path, chain in self._known.items() if path in present}
        growing = {path: found for path, tensor in present.items() if (found := _growth(look, tensor))}
        # Graphs are touched only under suspicion, and a chain that is known is not touched again.
        if (
            previous
            and not look.final
            and not any(chain.carries for chain in self._known.values() if chain.reach.spent)
        ):
            nodes = look.at.readings["graph_nodes"] - previous.readings["graph_nodes"]
            per_step = nodes / max(1, look.at.step - previous.step)
            for path in [path for path in growing if path not in self._known][:_MAX_PROBES]:
                reach = graphs.reach(present[path], per_step)
                if reach and reach.steps >= 3:
                    intent = code_reading.intent_of(look, path, top.along(path), set(), None)
                    self._known[path] = _Chain(reach, intent, look.at)
        chains = {path: chain for path, chain in self._known.items() if path in growing}
        # Other variables reach the same chain through the one that carries it.
        ranked = sorted(chains, key=lambda path: -chains[path].reach.steps / chains[path].reach.nodes)
        carriers = [path for path in ranked if chains[path].carries] or ranked[:1]
        if not any(chains[path].reach.spent for path in carriers):
            truncated = any(chain.intent.detached or _sums_for_backward(chain.intent) for chain in chains.values())
            carriers = carriers[:1]
        else:
            truncated, carriers = False, [path for path in carriers if chains[path].reach.spent]
        found = [self._suspect(look, path, chains[path], *growing[path], truncated) for path in carriers]
        for suspect in found[1:]:
            suspect.rate = suspect.size = 0  # the first has the whole curve's
        return merge(found)

    def _suspect(self, look: Look, path: Path, chain: _Chain, memory: str, growth: Growth, truncated: bool) -> Suspect:
        nodes, intent = look.walk.top.along(path), chain.intent
        holder = tree.render(path, nodes)
        trains = look.at.phase == "train" or look.at.train_step > chain.found.train_step
        lines = intent.carried_at + intent.sites
        where = min(lines, key=lambda line: "+=" not in line.source) if lines else None
        topic = "chain" if trains or chain.reach.spent else "no_grad"
        explanation, fix = advise(topic, code_reading.short_name(path, nodes), where.source if where else "")
        suspect = Suspect(frozenset([repr(path)]), "leak", "autograd_graph", memory, growth.rate, growth.size, look.at)
        suspect.since = look.moment_at(growth.since)
        suspect.holder, suspect.location, suspect.explanation, suspect.fix = holder, where, explanation, fix
        suspect.contents = f"a graph that spans the steps, about {format_bytes(growth.size)}"
        suspect.trains, suspect.unmeasured = trains, True
        steps = look.at.step - growth.since
        # Truncated backpropagation keeps a chain on purpose, until its window ends.
        restarts = intent.cleared and trains and not look.sources.mention("retain_graph")
        outlasted = look.at.epoch - chain.found.epoch > 2 or look.at.step - chain.found.step > _LONGEST_WINDOW
        if self._holders.ignores(holder):
            suspect.verdict = "harmless"
        elif not chain.reach.spent and (truncated or restarts or not chain.carries) and not outlasted:
            suspect.verdict = "waiting"
        elif not look.urgent and (steps < _LEAST_STEPS or look.at is chain.found):
            suspect.verdict, look.pending = "harmless", True
        return suspect


def _sums_for_backward(intent: Intent) -> bool:
    return intent.backpropagated and intent.joins


def _growth(look: Look, tensor: object) -> tuple[str, Growth] | None:
    """A chain grows where its tensors are until backward frees those, and then on the host, where its nodes are."""
    devices = [block.device for block in tensors.blocks(tensor)]  # type: ignore[arg-type]
    for memory in (*devices, "host"):
        for gauge in live_gauges(memory):
            if growth := look.curves.growth(gauge):
                return memory, growth
        if look.urgent and (growth := look.curves.footprint_growth(memory)):
            return memory, growth
    return None
