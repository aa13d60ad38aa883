"""Growth from one fit to the next, as when each fold's model is kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from leakcb.detection.curves import Curves
from leakcb.detection.series import Moment
from leakcb.diagnosis import code_reading, holders, tree
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.piles import contents, declared_bound, gather
from leakcb.diagnosis.roots import find_roots
from leakcb.diagnosis.source import Sources
from leakcb.diagnosis.suspects import Look, Plan, Suspect, merge
from leakcb.diagnosis.tracks import Tracks
from leakcb.diagnosis.walk import Walk, paused
from leakcb.diagnosis.watching import Watching
from leakcb.findings import Cause
from leakcb.sizes import format_bytes


class Rounds:
    def __init__(self, ignore: Sequence[str]) -> None:
        self._holders = holders.Holders(ignore, Watching())
        self._tracks: dict[str, Tracks] = {}
        self._counts: dict[str, int] = {}

    def count(self, stage: str) -> None:
        self._counts[stage] = self._counts.get(stage, 0) + 1

    def suspects(self, stage: str, seeds: Mapping[str, object]) -> list[Suspect]:
        """Call at the first step of a stage."""
        at = Moment(self._counts[stage])
        found = []
        with paused():
            roots = find_roots(seeds)
            walk = Walk(roots)
            look = Look(at, Plan(), Curves(), roots, walk, Sources(walk.files))
            for pile in gather(self._tracks.setdefault(stage, Tracks()).update(walk, at))[:4]:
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
                suspect = Suspect(pile.keys, "growing", cause, memory, 0, pile.size, Moment(0), holder, where)
                suspect.contents = f"{contents(pile, cause)}, +{format_bytes(each)} per {stage}"
                suspect.explanation, suspect.fix = advise(
                    "between_runs", code_reading.short_name(lead.path, lead.nodes)
                )
                found.append(suspect)
        return merge(found)
