"""How ranks agree without a collective: through the process group's store, on a thread, always with a timeout.

To stop at one step, a rank posts a request. Each rank's thread answers with the first step that its loop has not
yet reached, and the loop waits there until the highest answer is known. The answers never depend on a loop, which
may be inside an all-reduce, so this cannot deadlock. Ranks then meet at that step, and save only if all have come.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from leakcb import torch_private
from leakcb.findings import finding_from_dict
from leakcb.policy.actions import Request

TIMEOUT_SECONDS = 30.0
_BRIEF_SECONDS = 5.0
_PRINTS = 2
_RETRY_SECONDS = 0.01

T = TypeVar("T")


def is_connected() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Channel:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.position: Callable[[], int] = lambda: 0
        """The last step that the loop has reached. Calling it also makes the loop check in at its next one."""
        self.holding = False
        self.own = (0.0, 0.0)
        """This rank's host bytes and their growth per step."""
        self.neighbours = (0.0, 0.0)
        """The same, summed over the other ranks on this host."""
        self._published = [0, 0]
        self._prefix = ""
        self._round = 1
        self._request: Request | None = None
        self._target: int | None = None
        self._voted_at = 0.0
        self._decided = threading.Event()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._broken = False
        # About a thousand polls a second reach the store, however many ranks there are.
        self._interval = max(0.2, ranks / 1000)
        self._thread = threading.Thread(target=self._serve, name="leakcb-ranks", daemon=True)
        self._thread.start()
        self._ask(self._join, _BRIEF_SECONDS, None)

    def rank_zeros(self, value: list[str]) -> list[str]:
        """Rank 0's value, or this rank's own if that does not come."""

        def fetch() -> list[str] | None:
            if self._rank == 0:
                self._store().set(self._key("run"), json.dumps(value))
            return json.loads(text) if (text := self._get("run")) else None

        return self._until(fetch, _BRIEF_SECONDS) or value

    def may_print(self, about: str) -> bool:
        name = f"said/{hashlib.sha256(about.encode(errors='replace')).hexdigest()[:16]}"
        return self._ask(lambda: self._add(name, 1), 1.0, 1) <= _PRINTS

    def count(self, name: str, amount: int = 0) -> int:
        return self._ask(lambda: self._add(name, amount), 1.0, 0)

    def propose(self, request: Request) -> bool:
        """Return false if the store cannot be reached, so that this rank must act alone."""

        def post() -> bool:
            text = json.dumps(dataclasses.asdict(request))
            self._store().set(self._key(f"request/{self._add('requests', 1)}"), text)
            self._poll()
            return True

        return self._ask(post, _BRIEF_SECONDS, False)

    def due(self, position: int) -> Request | None:
        """While `holding`: wait for the agreed step to be known, and return the request if it has come."""
        self._decided.wait(TIMEOUT_SECONDS + _BRIEF_SECONDS)
        return self._request if self._target is None or position >= self._target else None

    def meet(self, *, everyone: bool, seconds: float) -> bool:
        """Wait for the others at the agreed step. All get the same answer: whether all came."""
        name, deadline = f"met/{self._round}", time.monotonic() + max(TIMEOUT_SECONDS, seconds)

        def outcome() -> str | None:
            joined = self._add("joined", 0)
            came = self._add(name, 0) >= (self._ranks if everyone else joined)
            hopeless = self._add("left", 0) or (everyone and joined < self._ranks) or time.monotonic() > deadline
            if came or hopeless:
                return str(self._store().compare_set(self._key(f"{name}/all"), "", "yes" if came else "no").decode())
            return self._get(f"{name}/all")

        self.count(name, 1)
        answer = self._until(outcome, deadline - time.monotonic() + _BRIEF_SECONDS)
        self._round, self._request, self._target = self._round + 1, None, None
        self._decided.clear()
        self.holding = False
        return answer == "yes"

    def close(self, *, linger: bool = False) -> None:
        """`linger` gives the others time to finish their files: a launcher kills them once one rank has failed."""
        self.own = (0.0, 0.0)
        self._ask(lambda: (self._publish(), self._add("left", 1)), 1.0, None)
        if linger:
            self._until(lambda: self._add("left", 0) >= self._add("joined", 0) or None, _BRIEF_SECONDS)
        self._jobs.put(None)
        self._thread.join(0 if self._broken else 1.0)

    def _serve(self) -> None:
        polled = time.monotonic()
        while True:
            interval = _RETRY_SECONDS if self.holding and not self._decided.is_set() else self._interval
            try:
                job = self._jobs.get(timeout=max(0.0, polled + interval - time.monotonic()))
            except queue.Empty:
                job, polled = self._poll, time.monotonic()
            if job is None:
                return
            try:
                job()
            except Exception:  # the store's host has gone, or the group was destroyed
                self._broken = True
                self._decided.set()
                return

    def _join(self) -> None:
        # A store outlives restarts and stages; the n-th channel of each rank talks to the n-th of the others.
        base = f"leakcb/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._prefix = f"{base}/{self._store().add(f'{base}/channels/{self._rank}', 1)}"
        self._add("joined", 1)

    def _poll(self) -> None:
        name = f"request/{self._round}"
        if not self.holding:
            self._publish()
            if text := self._get(name):
                fields = json.loads(text)
                findings = tuple(map(finding_from_dict, fields["findings"]))
                self._request = Request(fields["checkpoint"], fields["abort"], findings)
                self.holding = True
                self._vote(name, self.position() + 1)
        if self.holding and not self._decided.is_set() and self._request:
            expected = self._add("joined", 0) - self._add("left", 0)
            if self._add(f"{name}/votes", 0) >= expected or time.monotonic() > self._voted_at + TIMEOUT_SECONDS:
                self._target = int(self._get(f"{name}/step") or 0)
                self._decided.set()

    def _vote(self, name: str, step: int) -> None:
        highest = ""
        while int(highest or -1) < step:
            highest = self._store().compare_set(self._key(f"{name}/step"), highest, str(step)).decode()
        self._add(f"{name}/votes", 1)
        self._voted_at = time.monotonic()

    def _publish(self) -> None:
        totals = []
        for index, value in enumerate(map(round, self.own)):
            total = self._add(f"host/{socket.gethostname()}/{index}", value - self._published[index])
            self._published[index] = value
            totals.append(float(max(0, total - value)))
        self.neighbours = (totals[0], totals[1])

    def _ask(self, question: Callable[[], T], seconds: float, default: T) -> T:
        """Run on the channel's thread: a store whose host has hung would block its caller for many minutes."""
        answers: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._jobs.put(lambda: answers.put(question()))
        deadline = time.monotonic() + seconds
        while not self._broken and time.monotonic() < deadline:
            try:
                return answers.get(timeout=0.05)
            except queue.Empty:
                continue
        return default

    def _until(self, question: Callable[[], T | None], seconds: float) -> T | None:
        deadline = time.monotonic() + seconds
        while not self._broken and (left := deadline - time.monotonic()) > 0:
            if (answer := self._ask(question, left, None)) is not None:
                return answer
            time.sleep(max(_RETRY_SECONDS, self._ranks / 10_000))
        return None

    @staticmethod
    def _store() -> Any:
        # Fetched each time: a kept store would keep its port open after the group is destroyed.
        return torch_private.default_store()

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def _add(self, name: str, amount: int) -> int:
        return int(self._store().add(self._key(name), amount))

    def _get(self, name: str) -> str | None:
        store, key = self._store(), self._key(name)
        return store.get(key).decode() if store.check([key]) else None
