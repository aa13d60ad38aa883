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


class AttemptStore:
    """One rank's access to the current attempt's keys. Every method waits for the store, so use it on a thread."""

    def __init__(self, store: Callable[[], Any], rank: int, ranks: int) -> None:
        self._store = store
        self._rank = rank
        self._ranks = ranks
        self._prefix = ""
        """What this attempt's keys begin with."""
        self._all_joined = False
        self._questions = 0

    def join(self, name: str, seconds: float, pause: float) -> None:
        """A rank joins each `name` once. It waits up to `seconds` for a sign of life from ranks that came before."""
        for number in itertools.count():
            self._prefix = f"leakcb/{self._ranks}/{name}/{number}"
            if self._is_current(seconds, pause):
                self.add("joined")
                return
            self.add("stale")

    def show_life(self) -> None:
        """Answer the ranks that are still deciding whether to join."""
        if not self._all_joined:
            self._all_joined = self.count("joined") >= self._ranks
            questions = self.count("questions")
            if questions != self._questions:
                self._questions = questions
                self.add("answers")

    def _is_current(self, seconds: float, pause: float) -> bool:
        """Whether the keys under the present prefix are this attempt's."""
        if self.count("stale") or self.add(f"rank/{self._rank}") > 1:
            return False
        now = time.time()
        first_used = float(self.compare_set("first_used", repr(now)))
        if first_used == now or first_used >= _started:
            return True
        # Either the hosts' clocks differ, or these are the keys of an attempt that this rank never joined.
        answers = self.count("answers")
        deadline = time.monotonic() + seconds
        self.add("questions")
        while self.count("answers") == answers:
            all_left = 0 < self.count("joined") <= self.count("left")
            if all_left or self.count("stale") or time.monotonic() > deadline:
                return False
            time.sleep(pause)
        return True

    def add(self, name: str, amount: int = 1) -> int:
        return int(self._store().add(f"{self._prefix}/{name}", amount))

    def count(self, name: str) -> int:
        # Adding zero would do, but a FileStore logs every addition.
        return int(self.get(name) or 0)

    def get(self, name: str) -> str | None:
        store = self._store()
        key = f"{self._prefix}/{name}"
        return store.get(key).decode() if store.check([key]) else None

    def set(self, name: str, value: str) -> None:
        self._store().set(f"{self._prefix}/{name}", value)

    def compare_set(self, name: str, value: str, expected: str = "") -> str:
        """Set the key if it holds `expected`, which by default means that it is unset. Return what it holds now."""
        return str(self._store().compare_set(f"{self._prefix}/{name}", expected, value).decode())
