"""Growth that has a gauge of its own: a fragmenting heap, recompilation, and handles that no variable holds."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from leakcb.detection.series import Point, Series
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.holder_groups import HolderGroup
from leakcb.diagnosis.holders import Holders
from leakcb.diagnosis.suspects import Inspection, Suspect, gauge_change, live_gauges
from leakcb.heap import tree
from leakcb.model.sizes import MIB, format_bytes
from leakcb.probes import handles
from leakcb.usage import code_reading, source
from leakcb.usage.line_finder import LineFinder

_LEAST_SLACK = 48 * MIB
_AMPLIFICATION = 8
_LEAST_COMPILATIONS = 12  # torch gives up on one function after 8
_HANDLES = {
    "files": (handles.open_files, "file descriptors", "open|mkstemp|socket|pipe|dup|NamedTemporaryFile"),
    "threads": (threading.active_count, "threads", "Thread|ThreadPoolExecutor|Timer|SummaryWriter"),
}


class Footprint:
    def __init__(self, holders: Holders, watching: LineFinder) -> None:
        self._holders, self._watching = holders, watching
        self._slack = Series(tolerance=16 * MIB)
        self._compilations = Series()
        self._handles = {kind: Series(tolerance=4) for kind in _HANDLES}

    def suspects(self, look: Inspection, piles: list[HolderGroup], found: list[Suspect]) -> Iterator[Suspect]:
        told = [each for each in found if each.verdict in ("leak", "growing") or each.unmeasured]
        slack = self._fragmentation(look, piles)
        if slack and not any(each.memory == "host" for each in told):
            yield slack
        if recompiles := self._recompiles(look):
            yield recompiles
        piling = [suspect for kind in _HANDLES if (suspect := self._piling(look, kind))]
        if piling and not any(each.cause == "handles" for each in found):
            yield piling[-1]  # a thread that opens files is one fault

    def _fragmentation(self, look: Inspection, piles: list[HolderGroup]) -> Suspect | None:
        at = look.at
        if "host/slack" in at.readings and not look.final:
            self._slack.add(Point(at, at.readings["host/slack"] + (1 << 44)))
        rise, growth = self._slack.rise(), look.curves.growth("host/used")
        if not (rise and growth):
            return None
        first, last = rise.first.at, rise.last.at
        size = min(rise.size, gauge_change(first, last, "host/used"))
        if size < _AMPLIFICATION * gauge_change(first, last, "host/live_heap") or size < _LEAST_SLACK / 4:
            return None
        if size < _LEAST_SLACK:
            look.pending = True
            return None
        suspect = Suspect(frozenset(["slack"]), "waiting", "allocator_growth", "host", size / rise.steps, size, first)
        suspect.trains = rise.trains
        suspect.explanation, suspect.fix = advise("slack")
        # One small block a step is enough to pin one large gap a step.
        pins = (pile for pile in piles if pile.change.get(tree.TENSORS, 0) + pile.change.get(tree.ARRAYS, 0) >= 16)
        if pile := next(pins, None):
            self._watching.request_length(pile.lead.path, pile.lead.node.example, look.walk.reader)
            suspect.keys |= pile.keys
            suspect.holder, suspect.location = pile.holder(), self._holders.locate(look, pile, "")[1]
            suspect.verdict = "harmless" if self._holders.ignores(suspect.holder) else "leak"
            suspect.contents = f"{format_bytes(pile.size)} kept, for {format_bytes(size)} of heap"
            suspect.explanation, suspect.fix = advise("pinned_heap")
        return suspect

    def _recompiles(self, look: Inspection) -> Suspect | None:
        self._compilations.add(Point(look.at, look.at.readings["compilations"]))
        rise = self._compilations.rise()
        if rise is None or rise.late_share < 0.4:
            return None
        size = max(gauge_change(rise.first.at, rise.last.at, gauge) for gauge in live_gauges("host"))
        if rise.size < _LEAST_COMPILATIONS or rise.rises < 5 or size < MIB:
            look.pending = True
            return None
        suspect = Suspect(
            frozenset(["compile"]), "leak", "compile_cache", "host", size / rise.steps, size, rise.first.at
        )
        if look.awaits_boundary(rise.epochs):  # the first epoch may bring every shape there is
            suspect.verdict = "waiting"
        elif rise.size < 2 * _LEAST_COMPILATIONS and rise.epochs < 2:
            suspect.verdict, suspect.leak_at_end = "growing", True
        suspect.location, suspect.trains = code_reading.first_call(look, "compile"), rise.trains
        suspect.contents = f"{rise.size:,.0f} compilations so far"
        suspect.explanation, suspect.fix = advise("recompiles")
        return suspect

    def _piling(self, look: Inspection, kind: str) -> Suspect | None:
        gauge, (measure, noun, calls) = f"handles/{kind}", _HANDLES[kind]
        series = self._handles[kind]
        if gauge in look.at.readings and not look.final:
            series.add(Point(look.at, look.at.readings[gauge] + 1e6))
        rise = series.rise()
        if rise is None or rise.size < 12:
            return None
        self._watching.request(gauge, measure)
        # Pools and open shards fill up to a few dozen and stop.
        if (
            rise.size < (16 if rise.epochs > 2 else 256 if look.awaits_boundary(rise.epochs) else 64)
            or rise.late_share < 0.4
        ):
            look.pending = True
            return None
        suspect = Suspect(frozenset([gauge]), "leak", "handles", "handles", 0, 0, rise.first.at, trains=rise.trains)
        seen_at = self._watching.line(gauge)
        suspect.location = source.location(*seen_at) if seen_at else code_reading.first_call(look, calls)
        suspect.contents = f"{look.at.readings.get(gauge, rise.size):,.0f} {noun}, {rise.size:,.0f} of them new"
        suspect.explanation, suspect.fix = advise(kind)
        return suspect
