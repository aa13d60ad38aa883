"""Finds the keys that belong to this attempt of a job, in a store that may have outlived earlier ones.

No variable names the attempt: each of torchrun's agents counts its own restarts, and a change of members counts as
none. So ranks try numbered groups of keys in order, and take the first one that no earlier attempt has used.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import Any

_started = time.time()


def _start_again() -> None:
    global _started
    _started = time.time()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_again)


class Attempt:
    """One rank's place among the ranks that run now. Every method waits for the store, so none is for the loop."""

    def __init__(self, store: Callable[[], Any], rank: int, ranks: int) -> None:
        self._store, self._rank, self._ranks = store, rank, ranks
        self.prefix = ""
        """What this attempt's keys begin with."""
        self._all_joined = False
        self._questions = 0

    def join(self, name: str, seconds: float, pause: float) -> None:
        """A rank joins each `name` once. It waits up to `seconds` for a sign of life from ranks that came before."""
        for number in itertools.count():
            self.prefix = f"leakcb/{self._ranks}/{name}/{number}"
            if self._is_current(seconds, pause):
                self._add("joined")
                return
            self._add("stale")

    def show_life(self) -> None:
        """Answer the ranks that are still deciding whether to join."""
        if not self._all_joined:
            self._all_joined = self._count("joined") >= self._ranks
            before, self._questions = self._questions, self._count("questions")
            if self._questions != before:
                self._add("answers")

    def _is_current(self, seconds: float, pause: float) -> bool:
        if self._count("stale") or self._add(f"rank/{self._rank}") > 1:
            return False
        now = time.time()
        first_used = float(self._store().compare_set(f"{self.prefix}/first_used", "", repr(now)))
        if first_used == now or first_used >= _started:
            return True
        # Either the hosts' clocks differ, or these are the keys of an attempt that this rank never joined.
        answers, deadline = self._count("answers"), time.monotonic() + seconds
        self._add("questions")
        while self._count("answers") == answers:
            all_left = 0 < self._count("joined") <= self._count("left")
            if all_left or self._count("stale") or time.monotonic() > deadline:
                return False
            time.sleep(pause)
        return True

    def _add(self, name: str) -> int:
        return int(self._store().add(f"{self.prefix}/{name}", 1))

    def _count(self, name: str) -> int:
        # Adding zero would do, but a FileStore logs every addition.
        store, key = self._store(), f"{self.prefix}/{name}"
        return int(store.get(key)) if store.check([key]) else 0
