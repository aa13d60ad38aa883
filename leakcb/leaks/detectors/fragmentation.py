"""A heap that grows although the live bytes do not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from leakcb.detection.series import Series
from leakcb.heap import tree
from leakcb.leaks import thresholds
from leakcb.leaks.holders.locator import Locator
from leakcb.leaks.inspection import Detector, Inspection
from leakcb.model.evidence import Advice, Behaviour, Evidence, ExpectedEnd
from leakcb.model.gauges import HOST
from leakcb.model.sizes import format_bytes

_SLACK = Advice(
    "The heap grows although the live bytes do not: freed blocks are not being reused.",
    "empty_cache can give much of it back. Steadier shapes, or MALLOC_MMAP_THRESHOLD_=65536, prevent it.",
)
_PINNED = Advice(
    "Small results are kept between large freed blocks, so the heap cannot reuse the gaps.",
    "Write them into one tensor allocated in advance, or keep .tolist(). empty_cache gives back part, for a while.",
)
_LEAST_PINS = 16


class Fragmentation(Detector):
    """Blames a holder of small blocks if there is one, since one a step is enough to pin one large gap a step."""

    def __init__(self) -> None:
        self._slack, self._locator = Series(tolerance=thresholds.SLACK_SIZE / 3), Locator()

    def examine(self, inspection: Inspection) -> Iterator[Evidence]:
        at = inspection.at
        if HOST.slack in at.readings and not inspection.final:
            self._slack.add_reading(at, at.readings[HOST.slack])
        rise = self._slack.rise()
        if not rise or not inspection.curves.growth(HOST.used):
            return
        size = min(rise.size, rise.gauge_change(HOST.used))
        if size < max(thresholds.SLACK_AMPLIFICATION * rise.gauge_change(HOST.live_heap), thresholds.SLACK_SIZE / 4):
            return
        inspection.pending |= size < thresholds.SLACK_SIZE
        on_host = [each for each in inspection.found if each.largest_memory == HOST]
        explained = any(each.unmeasured or (each.significant and not each.behaviour.expected_end) for each in on_host)
        if size < thresholds.SLACK_SIZE or explained:
            return
        evidence = Evidence(
            frozenset(["slack"]),
            "allocator_growth",
            {HOST: size / rise.steps},
            rise.first.at,
            rise.steps,
            Behaviour(expected_end=ExpectedEnd()),
            advice=_SLACK,
            trains=rise.trains,
        )
        for group in inspection.groups:
            if group.change.get(tree.TENSORS, 0) + group.change.get(tree.ARRAYS, 0) >= _LEAST_PINS:
                lead = group.lead
                inspection.lines.request_length(lead.path, lead.node.example, inspection.walk.reader)
                evidence = replace(
                    evidence,
                    keys=evidence.keys | group.keys,
                    behaviour=Behaviour(never_intended=True),
                    holder=group.holder(),
                    location=self._locator.locate(inspection, group, inspection.lines.seen(lead.path))[1],
                    contents=f"{format_bytes(group.size)} kept, for {format_bytes(size)} of heap",
                    advice=_PINNED,
                )
                break
        yield evidence
