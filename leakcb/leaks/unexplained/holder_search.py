"""The searches for what holds a memory's unexplained growth. They run one to an inspection, the cheapest first."""

from __future__ import annotations

import enum
import math
from collections.abc import Container

from leakcb.detection.series import Rise
from leakcb.heap import search, tree
from leakcb.heap.effort import DENSE_SAMPLES, SAMPLES, Focus
from leakcb.heap.keepers import Keepers, Lead, LibraryVariable
from leakcb.heap.roots import Roots
from leakcb.leaks import thresholds
from leakcb.leaks.inspection import Detection, Inspection
from leakcb.leaks.unexplained import orphans
from leakcb.model.gauges import Memory

# With these the searches' cost is bounded, however often growth begins again.
_MOST_SEARCHES, _MOST_LIBRARY_SCANS = 18, 2
# A round that has found nothing is repeated only once the growth is this many times larger.
_SEARCH_AGAIN_FACTOR = 8
# The inspections that a newly found holder needs to show its growth.
_INSPECTIONS_TO_SHOW = 4
# Leads are followed if they have this share of the growth, and are its cause if they have the second.
_FOLLOWED_SHARE, _BLAMED_SHARE = 0.25, 0.5
# A walk's measure of a holder is right if it is within this factor of a scan's.
_AGREEMENT = 2


class SearchStep(enum.IntEnum):
    """The search that comes next."""

    NOTE_VARIABLES = 0
    COMPARE_VARIABLES = 1
    NOTE_GARBAGE = 2
    COMPARE_GARBAGE = 3
    NOTE_LIBRARIES = 4
    COMPARE_LIBRARIES = 5
    DONE = 6


class HolderSearch:
    """Each search is made twice, some growth apart, since only what grows as the memory does is to blame."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._keepers, self.stage = memory, Keepers(), SearchStep.NOTE_VARIABLES
        self._searches = self._library_scans = self._waits = self._step = 0
        self._level, self._due = 0.0, -math.inf
        self._garbage: dict[str, search.Orphans] = {}
        self.places: dict[LibraryVariable, None] = {}
        """The variables of libraries that lead to growth, from which later walks start too."""
        self.orphans: search.Orphans | None = None
        self.keeper: Lead | None = None
        """The largest lead, if the leads have most of the growth."""
        self.finished = False
        """Whether there is no more to learn of this growth."""
        self.in_full = False
        """Whether every search was made, and none was cut short."""

    @property
    def own_bytes(self) -> int:
        return self._keepers.own_bytes

    def advance(self, inspection: Inspection, detection: Detection, roots: Roots, rise: Rise) -> bool:
        """Make the next search if it is due, and return whether it was. `roots` are those that every walk has."""
        level, least = rise.last.size, thresholds.SEARCH_SIZE * inspection.scale
        # Memory was given back since the last search, so this growth may have another cause.
        restarted = self.stage > SearchStep.NOTE_VARIABLES and rise.first.at.step > self._step
        if self.orphans or self._searches >= _MOST_SEARCHES:
            self.finished = True
            return False
        if restarted and (self.stage < SearchStep.DONE or rise.size >= thresholds.UNATTRIBUTED_SIZE / 2):
            self.finished, self._waits = False, 0
            self._begin_again()
        elif self.stage is SearchStep.DONE and level >= self._due:
            self._begin_again()
        if self._waits == 1 and not self.keeper:  # A lead that has shown nothing would only slow every walk.
            growing = {each.path[0] for group in inspection.groups for each in group.paths}
            self.places = {place: None for place in self.places if place.name in growing}
        self._waits = max(0, self._waits - 1)
        too_little = self.stage is SearchStep.NOTE_LIBRARIES and rise.size < thresholds.LIBRARY_SIZE * inspection.scale
        if self._waits or level < self._due or too_little:
            return False
        self.stage = self._search(inspection, detection.focus, roots, rise, max(least, level - self._level))
        self._searches, self._level, self._step = self._searches + 1, level, inspection.at.step
        compares = self.stage in (
            SearchStep.COMPARE_VARIABLES,
            SearchStep.COMPARE_GARBAGE,
            SearchStep.COMPARE_LIBRARIES,
        )
        self._due = level + least if compares else -math.inf
        if self.stage is SearchStep.DONE:
            self._due, self._keepers = level + _SEARCH_AGAIN_FACTOR * rise.size, Keepers()
        return True

    @property
    def is_showing(self) -> bool:
        """Whether walks have only just been led to a holder."""
        return self._waits > 0

    def wait_for_walks(self) -> None:
        """Walks have just been led to something new, which may explain the growth."""
        self._waits = _INSPECTIONS_TO_SHOW

    def _begin_again(self) -> None:
        self.stage, self._due, self._keepers, self.keeper = SearchStep.NOTE_VARIABLES, -math.inf, Keepers(), None

    def _search(self, inspection: Inspection, focus: Focus, roots: Roots, rise: Rise, growth: float) -> SearchStep:
        """`growth` is that since the last search. Return the next stage."""
        keepers, stage, memory = self._keepers, self.stage, self._memory
        if stage is SearchStep.NOTE_VARIABLES:
            keepers.scan_variables(roots)
        elif stage is SearchStep.COMPARE_VARIABLES:
            self._follow(inspection, focus, keepers.scan_variables(roots, growth), growth)
        elif stage is SearchStep.NOTE_GARBAGE:
            found = search.find_orphans(inspection.walk.reached)
            self._garbage = {each.kind: each for each in found if orphans.account_for(each, None, memory, rise.size)}
            if not self._garbage:
                return SearchStep.NOTE_LIBRARIES
        elif stage is SearchStep.COMPARE_GARBAGE:
            again = (each for each in search.find_orphans(inspection.walk.reached) if each.kind in self._garbage)
            growing = (each for each in again if orphans.account_for(each, self._garbage[each.kind], memory, growth))
            self.orphans = next(growing, None)
            return SearchStep.DONE if self.orphans else SearchStep.NOTE_LIBRARIES
        elif stage is SearchStep.NOTE_LIBRARIES:
            if self.keeper or self._library_scans >= _MOST_LIBRARY_SCANS:
                self.finished = True
                return SearchStep.DONE
            self._library_scans += 1
            keepers.scan_libraries(rise.size)
        else:
            self._follow(inspection, focus, keepers.scan_large_globals(growth), growth)
            self.finished, self.in_full = True, not keepers.cut_short
        return SearchStep(stage + 1)

    def _follow(self, inspection: Inspection, focus: Focus, leads: list[Lead], growth: float) -> None:
        """Send later walks to the leads that this one has measured wrongly or not at all."""
        steps, measured = inspection.at.step - self._step, dict[int, float]()
        for group in inspection.groups:
            for growing in group.paths:
                holder = growing.named_nodes[-1].example
                size = tree.all_bytes(growing.change()) / growing.rise.steps * steps
                measured[id(holder)] = measured.get(id(holder), 0.0) + size

        def is_measured(lead: Lead) -> bool:
            sizes = ((measured[hop.id], hop.growth) for hop in lead.route if hop.id in measured)
            return any(max(pair) <= _AGREEMENT * min(pair) for pair in sizes)

        leads = [lead for lead in leads if not is_measured(lead)]
        size = sum(lead.size for lead in leads)
        if size < _FOLLOWED_SHARE * growth:
            return
        self.wait_for_walks()
        if size >= _BLAMED_SHARE * growth:
            self.keeper = max(leads, key=lambda lead: lead.size)
        for lead in leads:
            _aim(focus, lead, inspection.walk.visited)
            if lead.place:
                self.places[lead.place] = None


def _aim(focus: Focus, lead: Lead, reached: Container[int]) -> None:
    """`reached` has the objects that the last walk came to, and in which its sample was therefore too small."""
    focus.route.update(hop.id for hop in lead.route)
    for hop, inner in zip(lead.route, (*lead.route[1:], None), strict=False):
        if not hop.length:
            continue
        # An entry that has most of the growth deserves its own name, and no sample of a huge container would meet it.
        has_most = inner is not None and inner.growth >= _BLAMED_SHARE * hop.growth
        if inner and (has_most or hop.length > DENSE_SAMPLES):
            focus.members.setdefault(hop.id, set()).add(inner.id)
        if hop.length > SAMPLES and not has_most and (inner or hop.id in reached):
            focus.dense.add(hop.id)
