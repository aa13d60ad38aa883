"""Growth from one fit to the next, as when each fold's model is kept."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from leakcb.diagnosis import holder_groups, holder_kinds, thresholds
from leakcb.diagnosis.locator import Locator
from leakcb.diagnosis.path_history import PathHistory
from leakcb.heap.roots import find_roots
from leakcb.heap.walk import Walk, paused
from leakcb.model.evidence import Advice, Evidence
from leakcb.model.position import Position
from leakcb.model.sizes import format_bytes
from leakcb.usage import code_reading
from leakcb.usage.source import Sources

_ADVICE = Advice(
    "{name} is larger at the start of each run than of the one before.",
    "Keep a path or a metric, not the object. If this is meant, add it to `ignore`.",
)
_MOST_HOLDERS = 4


class BetweenRuns:
    """Compares the first steps of stages of the same name."""

    def __init__(self) -> None:
        self._locator = Locator()
        self._paths: dict[str, PathHistory] = defaultdict(PathHistory)
        self._counts: Counter[str] = Counter()

    def count(self, stage: str) -> None:
        self._counts[stage] += 1

    def examine(self, stage: str, seeds: Mapping[str, object]) -> list[Evidence]:
        with paused():
            roots = find_roots(seeds)
            walk = Walk(roots)
            groups = holder_groups.gather(self._paths[stage].update(walk, Position(self._counts[stage])))
            return list(self._evidence(stage, code_reading.Program(roots, walk, Sources(walk.files)), groups))

    def _evidence(
        self, stage: str, program: code_reading.Program, groups: list[holder_groups.HolderGroup]
    ) -> Iterator[Evidence]:
        for group in groups[:_MOST_HOLDERS]:
            lead = group.lead
            if not lead.node.items or lead.rise.replaced or group.size < thresholds.LEAST_SIZE:
                continue
            usage, where = self._locator.locate(program, group, None)
            if usage.bounded or holder_groups.declared_bound(program.walk.reader, lead):
                continue
            cause, each = holder_kinds.cause_of(group), format_bytes(group.size / lead.rise.steps)
            # It grows by the run and not by the step, so it has no rate.
            rates = {max(group.sizes, key=group.sizes.__getitem__): 0.0}
            yield Evidence(
                *(group.keys, cause, rates, Position(0), 0),
                holder=group.holder(),
                location=where,
                contents=f"{holder_groups.contents(group, cause)}, +{each} per {stage}",
                advice=_ADVICE.about(code_reading.short_name(lead.path, lead.nodes)),
            )
