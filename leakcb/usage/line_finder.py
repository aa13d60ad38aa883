"""Runs one line watch at a time, and remembers the lines that it found."""

from __future__ import annotations

import queue
from collections.abc import Hashable
from typing import Any

from leakcb.heap import objects
from leakcb.heap.objects import Reader
from leakcb.usage import line_watch
from leakcb.usage.line_watch import Line, LineWatch, Measure

HEAP = "heap"
_HEAP_STEPS = 12
_MAX_WATCHES = 8


class LineFinder:
    """Collects measures during an inspection, and then watches a few steps to find the line on which each rises."""

    def __init__(self) -> None:
        self._watch: LineWatch | None = None
        self._started = 0
        self._count = 0
        self._requests: dict[Hashable, Measure] = {}
        self._lines: dict[Hashable, Line | None] = {}
        self.heap: LineWatch | None = None
        """The finished watch of the heap's size."""

    @property
    def running(self) -> bool:
        return self._watch is not None

    def line(self, key: Hashable) -> Line | None:
        return self._lines.get(key)

    def settled(self, key: Hashable) -> bool:
        return key in self._lines

    def request(self, key: Hashable, measure: Measure) -> None:
        if key not in self._lines and not self.running:
            self._requests[key] = measure

    def request_length(self, key: Hashable, container: Any, reader: Reader) -> None:
        if base := reader.shape(container).container:
            self.request(key, line_watch.Length(container, base.__len__))
        elif type(container) is objects.LRU_CACHE:
            self.request(key, line_watch.Length(container, objects.cached_entries))
        elif type(container) is queue.SimpleQueue:
            self.request(key, line_watch.Length(container, queue.SimpleQueue.qsize))

    def begin(self, step: int, *, allowed: bool) -> None:
        requests, self._requests = self._requests, {}
        if requests and allowed and self._count < _MAX_WATCHES and line_watch.possible():
            self._watch, self._started, self._count = LineWatch(requests), step, self._count + 1
        else:
            self._lines.update(dict.fromkeys(requests))

    def poll(self, step: int, *, stop: bool = False) -> float:
        """End the watch if it has seen enough; return the seconds that it then cost."""
        watch = self._watch
        if watch is None:
            return 0.0
        enough = all(step - self._started >= _HEAP_STEPS if key == HEAP else watch.rose_on(key) for key in watch.net)
        if watch.active and not stop and not (enough and step > self._started + 1):
            return 0.0
        watch.stop()
        self._watch = None
        self._lines.update({key: watch.rose_on(key) for key in watch.net})
        if HEAP in watch.net:
            self.heap = watch
        return watch.seconds
