"""How much a growing holder has added to each memory, with what a walk cannot add up taken from the gauges."""

from __future__ import annotations

from dataclasses import replace

from leakcb.detection.series import Rise
from leakcb.heap import graphs, tree
from leakcb.leaks import thresholds
from leakcb.leaks.holders.groups import HolderGroup
from leakcb.leaks.holders.path_history import GrowingPath
from leakcb.leaks.inspection import Inspection
from leakcb.model.gauges import HOST, SHARED_MEMORY, Memory

# Objects with memory of their own, such as images, take the blame for growth this many times their visible size.
_OPAQUE_FACTOR = 4


class Occupancy:
    """A walk does not follow graphs, so the holders of graphs share the growth that no holder accounts for."""

    def __init__(self) -> None:
        self._spent: dict[tree.Path, bool] = {}

    def graph_shares(self, groups: list[HolderGroup]) -> dict[tree.Path, float]:
        """By each group's lead. Graphs that backward has emptied get no share beside those that are still full."""
        leads = {group.lead.path: group.lead.node for group in groups}
        self._spent = {path: spent for path, spent in self._spent.items() if path in leads}
        if len(leads) > 1:
            for path in leads.keys() - self._spent.keys():
                self._spent[path] = _has_spent_graphs(leads[path])
        full = [path for path in leads if not self._spent.get(path)] or list(leads)
        return {path: 1 / len(full) for path in full}


def _has_spent_graphs(holder: tree.Node) -> bool:
    nodes = [holder, *(node for _, node in holder.descendants())]
    tensor = next((node.graph for node in nodes if node.graph is not None), None)
    return tensor is not None and graphs.is_spent(tensor)


def sizes(inspection: Inspection, group: HolderGroup, graph_share: float) -> dict[Memory, float]:
    """`graph_share` is its share of the growth that no holder accounts for; 0 unless it holds graphs."""
    found = group.sizes
    if graph_share:
        walked = tree.bytes_by_memory(group.change)
        for memory in inspection.memories:
            grown = _unclaimed_despite_a_drop(group.lead, memory)
            if grown > 0:
                found[memory] = max(found.get(memory, 0), walked.get(memory, 0) + grown * graph_share)
    elif group.gains(tree.OPAQUE) and inspection.curves.growth(HOST.live_heap):
        grown = found[HOST] + _unclaimed(group.lead.rise, HOST)
        if grown > max(thresholds.UNATTRIBUTED_SIZE, _OPAQUE_FACTOR * found[HOST]):
            found[HOST] = grown
    if SHARED_MEMORY.free in inspection.at.readings and group.gains(tree.SHARED):
        found[SHARED_MEMORY] = group.change[tree.SHARED]
    return found


def _unclaimed_despite_a_drop(lead: GrowingPath, memory: Memory) -> float:
    """Something large that is freed meanwhile, such as an earlier model, hides the growth. So go by the rate since."""
    rise = lead.rise
    whole = _unclaimed(rise, memory)
    points = [point for point in lead.series.points if rise.first.at.step <= point.at.step <= rise.last.at.step]
    lowest = max(points, key=lambda point: _unclaimed(replace(rise, first=point), memory), default=rise.first)
    since = replace(rise, first=lowest)
    is_enough = sum(point.at.step > lowest.at.step for point in points) >= thresholds.LEAST_RISES
    is_hidden = whole < _unclaimed(since, memory) / 2
    return _unclaimed(since, memory) * rise.steps / since.steps if is_enough and is_hidden else whole


def _unclaimed(rise: Rise, memory: Memory) -> float:
    """The rise of a memory's live bytes, less what the walks saw arrive in holders."""
    read = (gauge for gauge in memory.live if gauge in rise.first.at.readings and gauge in rise.last.at.readings)
    return rise.gauge_change(next(read, memory.used)) - max(0.0, rise.gauge_change(memory.walked))
