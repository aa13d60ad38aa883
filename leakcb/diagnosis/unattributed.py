"""Growth that the walks do not account for: widen the search, then tell garbage from native memory."""

from __future__ import annotations

import ast
import math
import re
import time
from collections.abc import Iterator

from leakcb.detection.series import Point, Position, Rise, Series
from leakcb.diagnosis import cuda_stacks, kernel_caches
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.suspects import Inspection, Suspect, gauge_change, live_gauges
from leakcb.heap import registries, search
from leakcb.heap.search import Orphans
from leakcb.model.findings import Cause, Location
from leakcb.model.sizes import KIB, MIB, format_bytes
from leakcb.probes import malloc
from leakcb.probes.devices.history import History
from leakcb.usage import code_reading, source
from leakcb.usage.line_finder import HEAP, LineFinder

_SEARCH_FROM, _TELL_FROM = MIB, 8 * MIB
_LEAST_RATE = 2 * KIB
_MAX_SCANS = 5
_SHAPED_OPS = re.compile(r"conv|lstm|gru|rnn", re.IGNORECASE)
_FOREIGN = re.compile(r"alloc|_new\b|create|open|load|decode|lib\w*\.|ffi\.|ctypes\.", re.IGNORECASE)
_ORPHANS: dict[str, tuple[Cause, str]] = {
    "cycle": ("reference_cycle", "cycle"),
    "ctx": ("reference_cycle", "ctx"),
    "hook": ("reference_cycle", "hook_cycle"),
    "grad": ("autograd_graph", "create_graph"),
}


class Unattributed:
    def __init__(self, watching: LineFinder, history: History) -> None:
        self._watching, self._history = watching, history
        self._series: dict[str, Series] = {}
        self._previous: dict[str, tuple[Position, float]] = {}
        self.deep = self._widened = self._disturbed = False
        """Whether the next walk should also start from iterators that have no name."""
        self._widened_unread = self._heap_is_read = False
        self.registries: registries.Registries | None = None
        self._scans = self._quiet_looks = 0
        self._scanned_at = 0.0
        self._orphans: Orphans | None = None
        self._candidates: tuple[dict[str, Orphans], float] = ({}, 0.0)
        self._locations: dict[str, Location | None] = {}
        self._unfilled: float | None = None
        """The most that arrays made in advance can still add to the resident pages as they are filled."""
        self.wants_stacks = False
        """Whether the allocator's history could name the line for growth on a device."""

    def suspects(self, look: Inspection, held: list[Suspect]) -> Iterator[Suspect]:
        self._widened, self.deep = self.deep or self._disturbed, False
        start = time.thread_time()
        self._disturbed = bool(self.registries and self.registries.poll())
        look.search_seconds += time.thread_time() - start
        self._quiet_looks = 0 if self._disturbed else self._quiet_looks + 1
        self.wants_stacks, self._heap_is_read = False, "host/live_heap" in look.curves.latest
        for memory in look.curves.memories():
            if memory == "shm":  # other processes fill it too
                continue
            pinning = memory == "host" and any(each.memory == memory and each.verdict != "harmless" for each in held)
            rise = self._residual(look, memory, pinning=pinning)
            growth = next(filter(None, map(look.curves.growth, live_gauges(memory))), None)
            if not (rise and growth) or rise.size < _SEARCH_FROM * (1 if rise.size / rise.steps > _LEAST_RATE else 16):
                continue
            if gauge_change(rise.first.at, look.at, "compilations") >= 3:  # the compiler's; `Footprint` judges that
                continue
            holders = [each for each in held if memory in each.rates or each.cause == "autograd_graph"]
            explained = sum(each.rates.get(memory, 0) for each in holders)
            if any(each.unmeasured for each in holders) or rise.size / rise.steps < 0.7 * explained:
                continue
            if not look.final:
                start = time.thread_time()
                self._search(look, memory, rise)
                look.search_seconds += time.thread_time() - start
            look.pending |= not self._searched
            if rise.size / rise.steps > _LEAST_RATE or memory != "host" or self._orphans:
                suspect = self._explain(look, memory, rise)
                look.pending |= suspect.verdict == "harmless"
                self.wants_stacks |= memory.startswith("cuda") and not self._orphans and memory not in self._locations
                yield suspect

    @property
    def _searched(self) -> bool:
        """Whether the wider search has had time to name a holder."""
        return self._scans > 1 and self._quiet_looks > 4 and not self._candidates[0]

    def _residual(self, look: Inspection, memory: str, *, pinning: bool) -> Rise | None:
        """The rise of what the process keeps beyond what the walks add up."""
        at = look.at
        series = self._series.setdefault(memory, Series(tolerance=MIB))
        if memory == "host" and (self._history.ran or self._history.running):
            # The allocator's history takes host memory of its own, so this stretch says nothing.
            self._previous[memory], self._history.ran = (at, self._previous.get(memory, (at, 0.0))[1]), False
        elif pinning and "host/live_heap" in look.curves.latest and "host/live_heap" not in at.readings:
            # The heap was too costly to read, and the gaps that a growing holder pins would pass for live memory.
            self._widened_unread |= self._widened
        elif (at.phase == "train" or not at.train_step) and not look.final:
            before, total = self._previous.get(memory, (at, 0.0))
            widened = self._widened
            if memory == "host":
                widened, self._widened_unread = widened or self._widened_unread, False
            if widened or ("host/live_heap" in before.readings) != ("host/live_heap" in at.readings):
                # A search has memory of its own, and what it newly finds was there before: go on at the old rate.
                rise = series.rise()
                total += rise.size / rise.steps * (at.step - before.step) if rise else 0
            else:
                total += self._kept(before, at, memory) - gauge_change(before, at, f"{memory}/walked")
            self._previous[memory] = (at, total)
            # Series compares sizes by ratio too, so keep them well above zero.
            series.add(Point(at, total + (1 << 44)))
        return series.rise()

    def _search(self, look: Inspection, memory: str, rise: Rise) -> None:
        if self._scans >= _MAX_SCANS or rise.last.size < self._scanned_at or self._orphans:
            return
        if self.registries is None:
            self.registries, self.deep = registries.Registries(), True
            self._scans, self._scanned_at, self._quiet_looks = 1, rise.last.size + 2 * _SEARCH_FROM * look.scale, 0
        elif self._quiet_looks > 2:
            # Some garbage is always there; it is to blame only if it grows as the memory does.
            orphans, (earlier, then) = search.find_orphans(look.walk.reached), self._candidates
            grown = rise.last.size - then
            growing = (o for o in orphans if o.kind in earlier and _accounts_for(o, earlier[o.kind], memory, grown))
            self._orphans = next(growing, None)
            plausible = {each.kind: each for each in orphans if _accounts_for(each, None, memory, rise.size)}
            self._candidates = ({} if earlier else plausible, rise.last.size)
            self._scans, self._disturbed = self._scans + 1, True
            self._scanned_at = rise.last.size + (_SEARCH_FROM if self._candidates[0] else 8 * rise.size)

    def _explain(self, look: Inspection, memory: str, rise: Rise) -> Suspect:
        size = rise.size
        suspect = Suspect(frozenset([f"unheld {memory}"]), "harmless", "unknown", memory, 0, size, rise.first.at)
        suspect.rate, suspect.trains = size / rise.steps, rise.trains
        topic, name, by_kind, ready = "unknown", "it", False, self._searched
        if self._orphans:
            (suspect.cause, topic), by_kind, ready = _ORPHANS[self._orphans.kind], True, True
            suspect.holder, suspect.location = _trace_orphans(look, self._orphans)
            suspect.contents, name = f"about {format_bytes(size)} that no variable refers to", suspect.holder or name
        elif self.registries and self.registries.atexit_rises > 1:
            suspect.cause, suspect.holder, topic = "python_objects", "atexit's callbacks", "registry"
            suspect.location = code_reading.first_call(look, "register")
        elif memory != "host":
            topic = "device"
            if ready and memory not in self._locations:
                self._locations[memory] = cuda_stacks.largest_line(memory)
            suspect.location = self._locations.get(memory)
        elif "host/live_heap" in look.at.readings and not look.walk.cut_short:
            if ready and size >= _TELL_FROM * look.scale / 2:
                self._watching.request(HEAP, malloc.live_bytes)
            ready &= self._watching.settled(HEAP)
            suspect.location, shapes = self._heap_hint()
            plans, line = kernel_caches.cudnn_plans(look, self._watching.heap) if ready else (False, None)
            room = kernel_caches.cudnn_capacity() - size
            if plans and room > 0:
                suspect.cause, suspect.location, shapes = "compile_cache", line, True
                suspect.explanation, suspect.fix = advise("plan_cache")
                if room < math.inf:
                    suspect.verdict, suspect.horizon = "expected", room / suspect.rate
                    return suspect
            elif plans:  # it has outgrown the cache's limit, so it is something else
                shapes = False
            suspect.cause, topic = (
                ("compile_cache", "plan_cache" if plans else "shape_cache") if shapes else ("native_heap", "native")
            )
            by_kind = shapes and rise.steps >= 200 and rise.late_share > 0.46 and not look.awaits_boundary(rise.epochs)
        elif "host/live_heap" not in look.curves.latest:
            topic = "unread_heap"
        suspect.explanation, suspect.fix = advise(topic, name, suspect.location.source if suspect.location else "")
        if look.urgent or (ready and size >= _TELL_FROM * (look.scale / 2 if by_kind else look.scale**0.5)):
            steady, known = rise.late_share >= 0.42, suspect.cause != "unknown" or memory != "host"
            if by_kind or (steady and known and rise.epochs >= 3):
                suspect.verdict = "leak"
            elif (look.awaits_boundary(rise.epochs) and not look.plan.only_epoch) or not steady:
                suspect.verdict, suspect.leak_at_end = "waiting", steady and known
            else:
                suspect.verdict, suspect.leak_at_end = "growing", known
        return suspect

    def _heap_hint(self) -> tuple[Location | None, bool]:
        """The line whose net allocation is most like the leak's, and whether it feeds a kernel ever new shapes."""
        watch = self._watching.heap
        leaked = sum(watch.net[HEAP].values()) if watch else 0
        if not watch or leaked <= 0:
            return None, False
        lines = {line: net / leaked for line, net in watch.inner_net(HEAP).items() if net > 0.4 * leaked}
        for line in sorted(lines, key=lines.__getitem__, reverse=True):
            where = source.location(*line, hint=True)
            sizes = [size // 64 for size in watch.changes[HEAP][line] if size > 0]
            runs_kernel = _SHAPED_OPS.search(" ".join([where.source, *watch.library_files.get(line, ())]))
            if runs_kernel and len(set(sizes)) > 0.7 * len(sizes) > 3:
                return where, True

        def oddness(line: tuple[str, int]) -> float:
            text = source.location(*line).source
            return abs(lines[line] - 1) + 0.5 * (not _FOREIGN.search(text)) + bool(re.search(r"\b(torch|np|F)\.", text))

        return (source.location(*min(lines, key=oddness), hint=True) if lines else None), False

    def _kept(self, before: Position, after: Position, memory: str) -> float:
        """The change in live bytes."""

        def change(gauge: str) -> float:
            return gauge_change(before, after, gauge)

        if memory != "host":
            return change(f"{memory}/allocated") + change(f"{memory}/pools")
        # Pinned blocks are rounded up to a power of two, so a holder's can be twice what a walk adds up.
        pinned = change("host/pinned") - min(max(0.0, change("host/pinned")) / 2, max(0.0, change("host/walked")))
        # On a Mac the device's memory is part of the process's footprint.
        used = change("host/used") - change("host/pinned")
        used -= min(max(0.0, used), max(0.0, change("mps/driver")))
        # Pages of a buffer allocated in advance raise `used` alone, and are no growth. What is mapped past malloc is.
        mapped = min(used, change("host/address_space")) if "host/address_space" in after.readings else used
        if "host/live_heap" in after.readings:
            beyond = mapped - change("host/live_heap") - change("host/slack")
            return pinned + change("host/live_heap") + (beyond if beyond > 4 * MIB else 0)
        if self._heap_is_read:
            return pinned + mapped
        # Other allocators reserve address space far ahead, so only the size of the arrays limits that excuse.
        unfilled = before.readings["host/walked"] if self._unfilled is None else self._unfilled
        filled = min(unfilled, used - mapped)
        self._unfilled = unfilled - filled
        return pinned + used - filled


def _accounts_for(orphans: Orphans, earlier: Orphans | None, memory: str, growth: float) -> bool:
    # A tensor in a cycle through its graph keeps that graph too, which cannot be added up.
    share = 0.3 if orphans.kind == "cycle" else 0.02
    size = orphans.size.get(memory, 0) - (earlier.size.get(memory, 0) if earlier else 0)
    return orphans.count >= 8 and size >= share * growth


def _trace_orphans(look: Inspection, orphans: Orphans) -> tuple[str | None, Location | None]:
    if orphans.kind == "grad":
        return None, code_reading.first_call(look, "backward|manual_backward", keyword="create_graph")
    if orphans.kind == "hook":
        return "a tensor's _backward_hooks", code_reading.first_call(look, "register_hook")
    if not orphans.attribute:
        return None, None
    stores = [
        place
        for place in look.sources.named(orphans.attribute)
        if isinstance(getattr(place.node, "ctx", None), ast.Store) or "append" in source.identifiers(place.parent.node)
    ]

    def unlikeliness(place: source.Place) -> tuple[bool, bool]:
        # The line that closes the cycle stores an object, not None or an empty list.
        cls = place.enclosing(ast.ClassDef)
        elsewhere = getattr(cls and cls.node, "name", "") != orphans.owner
        return place.location().source.endswith(("None", "[]", "{}")), elsewhere

    where = min(stores, key=unlikeliness).location(hint=len(stores) > 1) if stores else None
    if orphans.kind == "ctx":
        return f"ctx.{orphans.attribute} in {orphans.owner}", where
    return f"{orphans.owner}.{orphans.attribute}", where
