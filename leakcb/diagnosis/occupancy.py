"""How much a growing holder has added to each memory, with what a walk cannot add up taken from the gauges."""

from __future__ import annotations

from leakcb.detection.series import Position
from leakcb.diagnosis.holder_groups import HolderGroup
from leakcb.diagnosis.suspects import Inspection, gauge_change, live_gauges
from leakcb.heap import graphs, tree
from leakcb.model.sizes import MIB


def unclaimed(first: Position, last: Position, memory: str) -> float:
    """The rise of a memory's live bytes between two looks, less what the walks saw arrive in holders."""
    gauge = next((each for each in live_gauges(memory) if each in first.readings and each in last.readings), "")
    return gauge_change(first, last, gauge) - max(0.0, gauge_change(first, last, f"{memory}/walked"))


class Occupancy:
    """A walk does not follow graphs, so the holders of graphs share the growth that no holder accounts for."""

    def __init__(self) -> None:
        self._spent: dict[tree.Path, bool] = {}

    def graph_shares(self, piles: list[HolderGroup]) -> dict[tree.Path, float]:
        """By each pile's lead. Graphs that backward has emptied get no share beside those that are still full."""
        counts = {pile.lead.path: count for pile in piles if (count := pile.change.get(tree.GRAPHS, 0)) > 0}
        self._spent = {path: spent for path, spent in self._spent.items() if path in counts}
        for pile in piles if len(counts) > 1 else ():
            if pile.lead.path in counts and pile.lead.path not in self._spent:
                nodes = [pile.lead.node, *(node for _, node in pile.lead.node.descendants())]
                tensor = next((node.graph for node in nodes if node.graph is not None), None)
                self._spent[pile.lead.path] = tensor is not None and graphs.is_spent(tensor)
        full = [path for path in counts if not self._spent.get(path)] or list(counts)
        return {path: 1 / len(full) for path in full}

    def sizes(self, look: Inspection, pile: HolderGroup, graph_share: float) -> dict[str, float]:
        sizes, first, last = pile.sizes, pile.lead.rise.first.at, pile.lead.rise.last.at
        for memory in look.curves.memories() if graph_share else ():
            if memory != "shm" and (grown := unclaimed(first, last, memory)) > 0:
                # The host's size already has the least that a graph holds.
                walked = tree.bytes_by_memory(pile.change).get(memory, 0)
                sizes[memory] = max(sizes.get(memory, 0), walked + grown * graph_share)
        if not graph_share and pile.change.get(tree.OPAQUE, 0) > 0 and look.curves.growth("host/live_heap"):
            # Objects with memory of their own, such as images.
            grown = sizes["host"] + unclaimed(first, last, "host")
            if grown > max(8 * MIB, 4 * sizes["host"]):
                sizes["host"] = grown
        if "shm/free" in look.at.readings and pile.change.get(tree.SHARED, 0) > 0:
            sizes["shm"] = pile.change[tree.SHARED]
        return sizes
