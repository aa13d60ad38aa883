"""Growth from one fit to the next, as when each fold's model is kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from leakcb.detection.curves import Curves
from leakcb.detection.series import Position
from leakcb.diagnosis import holders
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.holder_groups import contents, declared_bound, gather
from leakcb.diagnosis.path_history import PathHistory
from leakcb.diagnosis.suspects import Inspection, RunLength, Suspect, merge
from leakcb.heap import tree
from leakcb.heap.roots import find_roots
from leakcb.heap.walk import Walk, paused
from leakcb.model.findings import Cause
from leakcb.model.sizes import format_bytes
from leakcb.usage import code_reading
from leakcb.usage.line_finder import LineFinder
from leakcb.usage.source import Sources


class BetweenRuns:
    def __init__(self, ignore: Sequence[str]) -> None:
        self._holders = holders.Holders(ignore, LineFinder())
        self._tracks: dict[str, PathHistory] = {}
        self._counts: dict[str, int] = {}

    def count(self, stage: str) -> None:
        self._counts[stage] = self._counts.get(stage, 0) + 1

    def suspects(self, stage: str, seeds: Mapping[str, object]) -> list[Suspect]:
        """Call at the first step of a stage."""
        at = Position(self._counts[stage])
        found = []
        with paused():
            roots = find_roots(seeds)
            walk = Walk(roots)
            look = Inspection(roots, walk, Sources(walk.files), at, RunLength(), Curves())
            for pile in gather(self._tracks.setdefault(stage, PathHistory()).update(walk, at))[:4]:
                lead, holder = pile.lead, pile.holder()
                each = pile.size / lead.rise.steps
                if not lead.node.items or lead.rise.replaced or pile.size < holders.LEAST_SIZE:
                    continue
                if self._holders.ignores(holder) or declared_bound(walk.reader, lead):
                    continue
                intent, where = self._holders.locate(look, pile, "")
                if intent.bounded:
                    continue
                in_tensors = tree.data_bytes(pile.change) > pile.size / 2
                cause: Cause = "tensor_accumulation" if in_tensors else "python_objects"
                memory = max(pile.sizes, key=lambda name: pile.sizes[name] * (1 if name == "host" else 8))
                suspect = Suspect(pile.keys, "growing", cause, memory, 0, pile.size, Position(0), holder, where)
                suspect.contents = f"{contents(pile, cause)}, +{format_bytes(each)} per {stage}"
                suspect.explanation, suspect.fix = advise(
                    "between_runs", code_reading.short_name(lead.path, lead.nodes)
                )
                found.append(suspect)
        return merge(found)
