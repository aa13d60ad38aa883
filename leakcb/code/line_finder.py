"""Runs one line watch at a time, and remembers what each has seen."""

from __future__ import annotations

import queue
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from leakcb.code import line_watch
from leakcb.code.heap_watch.watch import HeapSighting, HeapWatch
from leakcb.code.limits import Limit
from leakcb.code.line_watch import Line, LineWatch, Measure
from leakcb.code.sighting import UNSEEN, Sighting
from leakcb.heap import objects
from leakcb.heap.objects import Reader

_MAX_WATCHES = 8
# Growth that goes on may have another line by the time the run is this many times longer.
_LONGER = 4
# What a first watch has seen can lead to more limits, which a second one reads.
_WATCHES_FOR_ONE = 2
# A limit is read in this many steps.
_READINGS = 4
# A limit that has not run often enough within this many steps is given up on.
_LIMIT_STEPS = 16


class LineFinder:
    """Collects measures during an inspection, and then watches a few steps to find the line on which each rises."""

    def __init__(self) -> None:
        self._watch: LineWatch | None = None
        self._started = 0
        self._count = 0
        self._requests: dict[Hashable, Measure] = {}
        self._limits: dict[Hashable, Sequence[Limit]] = {}
        self._awaited: list[Hashable] = []
        self._library_lines: list[Line] = []
        self._seen: dict[Hashable, Sighting] = {}
        self._tries: Counter[Hashable] = Counter()
        self._heap_rate = 0.0
        self._next_heap_step = 0
        self._heap_watch: HeapWatch | None = None
        self.heap: HeapSighting | None = None
        """None until the heap has been watched."""

    @property
    def running(self) -> bool:
        return self._watch is not None or self._heap_watch is not None

    def seen(self, key: Hashable) -> Sighting:
        return self._seen.get(key, UNSEEN)

    def line(self, key: Hashable) -> Line | None:
        return self.seen(key).line

    def has_run(self, line: Line) -> bool:
        """Whether any watch has seen this line begin."""
        return any(line in each.ran for each in (*self._seen.values(), self.heap or UNSEEN))

    def settled(self, key: Hashable) -> bool:
        return key in self._seen

    def will_read(self, key: Hashable, limits: Sequence[Limit]) -> bool:
        """Whether a watch, now or to come, has still to read one of these limits."""
        unread = any(limit.key not in self.seen(key).readings for limit in limits)
        return unread and self._tries[key] < _WATCHES_FOR_ONE

    def request(self, key: Hashable, measure: Measure, limits: Sequence[Limit] = ()) -> None:
        if (not self.settled(key) or self.will_read(key, limits)) and not self.running:
            self._requests[key] = measure
            self._limits[key] = limits or self._limits.get(key, ())

    def request_heap(self, rate: float) -> None:
        """The heap gains this much in a step. It is watched when no other watch is asked for."""
        self._heap_rate = rate

    def request_callers(self, line: Line) -> None:
        """The line is a library's, and is the key of its sighting."""
        self.request(line, _unmeasured)
        if line not in self._library_lines:
            self._library_lines.append(line)

    def request_length(
        self,
        key: Hashable,
        container: Any,
        reader: Reader,
        limits: Sequence[Limit] = (),
        library_names: Sequence[str] = (),
    ) -> None:
        if base := reader.layout(container).container:
            self.request(key, line_watch.Length(container, base.__len__, library_names), limits)
        elif type(container) is objects.LRU_CACHE:
            self.request(key, line_watch.Length(container, objects.cached_entries), limits)
        elif type(container) is queue.SimpleQueue:
            self.request(key, line_watch.Length(container, queue.SimpleQueue.qsize), limits)
        elif limits:
            self.request(key, _unmeasured, limits)

    def begin(self, step: int) -> None:
        requests, self._requests = self._requests, {}
        limits, self._limits = self._limits, {}
        if requests and self._count < _MAX_WATCHES and line_watch.possible():
            self._watch = LineWatch(requests, limits, step, [each for each in self._library_lines if each in requests])
            self._started = step
            self._count += 1
            self._awaited = [key for key, measure in requests.items() if measure is not _unmeasured]
        else:
            self._seen.update({key: self.seen(key) for key in requests})
            self._tries.update(dict.fromkeys(requests, _WATCHES_FOR_ONE))
            self._begin_on_heap(step)

    def poll(self, step: int, *, stop: bool = False) -> float:
        """End the watch if it has seen enough; return the seconds that it then cost."""
        watch = self._watch
        if watch is None:
            return self._poll_heap(step, stop=stop)
        watch.step = step
        steps = step - self._started
        has_lines = all(map(watch.rose_on, self._awaited))
        has_limits = steps >= _LIMIT_STEPS or watch.is_read(_READINGS)
        is_done = has_lines and has_limits and steps > 1
        if watch.active and not stop and not is_done:
            return 0.0
        watch.stop()
        self._watch = None
        self._seen.update({key: watch.sighting(key) for key in watch.changes})
        self._tries.update(list(watch.changes))
        return watch.seconds

    def _begin_on_heap(self, step: int) -> None:
        rate, self._heap_rate = self._heap_rate, 0.0
        if self._heap_watch:
            self._heap_watch.pass_over()
        elif rate and step >= self._next_heap_step and not self.running:
            self._next_heap_step = _LONGER * step
            if line_watch.possible():
                self._heap_watch = HeapWatch(rate, step)
            else:
                self.heap = HeapSighting()

    def _poll_heap(self, step: int, *, stop: bool) -> float:
        watch = self._heap_watch
        if watch is None or not (stop or watch.is_done(step)):
            return 0.0
        self._heap_watch = None
        seen = watch.finish()
        if seen.keeper or self.heap is None:
            self.heap = seen
        return watch.tracer.seconds


def _unmeasured() -> float:
    """For a holder that has no length to follow, of which only the limits are read."""
    return 0
