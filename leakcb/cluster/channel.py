"""How ranks agree without a collective: through the process group's store, on a thread, always with a timeout.

To stop at one step, a rank posts a request. Each rank's thread answers with the first position that its loop has not
yet reached, and the loop waits there until the highest answer is known. The answers never depend on a loop, which
may be inside an all-reduce, so this cannot deadlock. Ranks then meet at that position, and save only if all have come.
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
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from leakcb.cluster.attempts import Attempt
from leakcb.model.findings import Finding, finding_from_dict
from leakcb.model.sizes import MIB
from leakcb.support import torch_private

TIMEOUT_SECONDS = 30.0
BRIEF_SECONDS = 5.0
_SAVING_SECONDS = 1800.0
_PRINTS = 2
_CPU_SHARE = 0.001
# One counter sums a host's ranks: MiB in use above this, and bytes per step below.
_RATES = 1 << 36

T = TypeVar("T")
_inherited_groups: weakref.WeakSet[Any] = weakref.WeakSet()
_channels_opened: weakref.WeakKeyDictionary[Any, Counter[tuple[str, int]]] = weakref.WeakKeyDictionary()
Attendance = Literal["everyone", "watchers", "incomplete"]
"""Who came to a meeting: every rank of the job, every rank that is watching, or not even those."""


def _group() -> Any:
    return torch.distributed.group.WORLD if torch.distributed.is_available() else None


def is_connected() -> bool:
    """False in a rank's forked child, where the store's socket is still the parent's."""
    return (group := _group()) is not None and group not in _inherited_groups


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited_groups.update(filter(None, [_group()])))


@dataclasses.dataclass(frozen=True)
class StopRequest:
    """One rank's request that all ranks stop at the same step, to save a checkpoint, to abort, or both."""

    checkpoint: bool
    abort: bool
    trigger: str
    about: str
    """Identifies the reason, and is the same on all ranks that ask for the same one."""
    findings: tuple[Finding, ...]


@dataclasses.dataclass
class Round:
    """One request, from this rank's vote to the meeting."""

    request: StopRequest
    since: float = dataclasses.field(default_factory=time.monotonic)
    target: int = 0
    """The agreed position; 0 if some rank did not answer."""
    decided: threading.Event = dataclasses.field(default_factory=threading.Event)


class Channel:
    """One rank's line to the others, for the length of one stage."""

    def __init__(self, stage: str, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.position: Callable[[], int] = lambda: 0
        """The last step that the loop has reached. Calling it also makes the loop check in at its next one."""
        self.round: Round | None = None
        self.saving = False
        """While true, the ranks that have already stopped wait for this one."""
        self.others_stuck = False
        """Whether others are still in a save that failed here. Only this rank's exit frees them from a collective."""
        self.own = (0.0, 0.0)
        """This rank's host bytes and their growth per step."""
        self.neighbours = (0.0, 0.0)
        """The same, summed over the other ranks on this host."""
        self._host = socket.gethostname()
        self._published, self._number = 0, 1
        self._opened_at = time.monotonic()
        self._attempt = Attempt(self._store, rank, ranks)
        self._raised: Counter[str] = Counter()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._broken = self._left = False
        # However many ranks there are, the store gets about a thousand polls a second, and ten times that in a round.
        self._interval, self._retry = max(0.2, ranks / 1000), max(0.01, ranks / 10_000)
        self._thread = threading.Thread(target=self._serve, name="leakcb-ranks", daemon=True)
        self._thread.start()
        # The n-th channel of each rank talks to the n-th of the others.
        opened = _channels_opened.setdefault(_group(), Counter())
        opened[stage, rank] += 1
        name = f"{stage}/{opened[stage, rank]}"
        self._ask(lambda: self._join(name), BRIEF_SECONDS, None)

    def first(self, name: str, value: str | None) -> str | None:
        """The value that was offered first. A rank without one waits for it."""
        if value is None:
            return self._until(lambda: self._get(name), TIMEOUT_SECONDS)
        return self._ask(lambda: self._settle(name, value), BRIEF_SECONDS, value)

    def may_print(self, about: str) -> bool:
        return self._ask(lambda: self._turn(about), 1.0, 1) <= _PRINTS

    def count(self, name: str, amount: int = 0) -> int:
        return self._ask(lambda: self._add(name, amount), 1.0, 0)

    def propose(self, request: StopRequest) -> bool:
        """Return false if the store cannot be reached, so that this rank must act alone."""

        def post() -> bool:
            if self._turn(f"request {request.about}") == 1:  # one leak on a thousand ranks is one checkpoint
                text = json.dumps(dataclasses.asdict(request))
                self._store().set(self._key(f"request/{self._add('requests', 1)}"), text)
            self._poll()
            return True

        return self._ask(post, BRIEF_SECONDS, False)

    def target(self, round_: Round) -> int:
        if not self._broken and not round_.decided.wait(TIMEOUT_SECONDS + BRIEF_SECONDS):
            self._broken = True
        return round_.target

    def meet(self, *, everyone: bool, seconds: float) -> Attendance:
        """End the round: wait for the others at the agreed position. All get the same answer."""
        name, deadline = f"met/{self._number}", time.monotonic() + seconds

        def outcome() -> str | None:
            joined = self._add("joined", 0)
            came = self._add(name, 0) >= (self._ranks if everyone else joined)
            hopeless = self._add("left", 0) or (everyone and joined < self._ranks) or time.monotonic() > deadline
            if not came and not hopeless:
                return self._get(f"{name}/all")
            who = "incomplete" if not came else "everyone" if joined >= self._ranks else "watchers"
            return self._settle(f"{name}/all", who)

        self.count(name, int(seconds > 0))
        # A rank that has been counted waits longer for a slow store, as the others may be saving.
        answer = self._until(outcome, seconds + (TIMEOUT_SECONDS if seconds else BRIEF_SECONDS))
        self._number += 1
        self.round = None
        return cast(Attendance, answer or "incomplete")

    def end_save(self, *, failed: bool) -> None:
        """Tell the others that this rank is out of the save. If it failed here, wait until they are out too."""
        name = f"saved/{self._number}"
        self.count(name, 1)
        if failed:
            all_out = self._until(lambda: self._add(name, 0) >= self._add("joined", 0) or None, TIMEOUT_SECONDS)
            self.others_stuck = not all_out

    def close(self, *, linger: bool = False) -> None:
        """`linger` waits for the others' files and checkpoint: a launcher kills them once one rank has failed."""
        if threading.current_thread() is self._thread:  # a collection on it has finalised the monitor
            self._jobs.put(self._leave)
            self._jobs.put(None)
            return
        try:
            self._ask(self._leave, 1.0, None)
            if linger:
                self._linger()
        finally:
            self._jobs.put(None)
        self._thread.join(0 if self._broken else 1.0)

    def _linger(self) -> None:
        def all_left() -> bool | None:
            return self._add("left", 0) >= self._add("joined", 0) or None

        # A save that holds the interpreter's lock can miss a few beats.
        beats, seconds, deadline = 0, BRIEF_SECONDS, time.monotonic() + _SAVING_SECONDS
        while not self._until(all_left, seconds) and time.monotonic() < deadline:
            before, beats, seconds = beats, self.count("saving"), TIMEOUT_SECONDS
            if beats <= before or self.others_stuck:
                return

    def _serve(self) -> None:
        next_poll = time.monotonic() + self._interval
        try:
            while True:
                try:
                    job = self._jobs.get(timeout=max(0.0, next_poll - time.monotonic()))
                except queue.Empty:
                    start = time.thread_time()
                    self._poll()
                    earned = min(2.0, (time.thread_time() - start) / _CPU_SHARE)
                    next_poll = time.monotonic() + max(self._interval, earned)
                else:
                    if job is None:
                        return
                    job()
                if (round_ := self.round) and not round_.decided.is_set():
                    next_poll = min(next_poll, time.monotonic() + self._retry)
        except Exception:  # the store's host has gone, or the group was destroyed
            self._broken = True
            if round_ := self.round:
                round_.decided.set()

    def _join(self, name: str) -> None:
        self._attempt.join(name, TIMEOUT_SECONDS, max(0.05, self._retry))
        self._poll()

    def _leave(self) -> None:
        self.own, self.saving, self._left = (0.0, 0.0), False, True
        self.position = lambda: 0
        self._publish()
        self._add("left", 1)

    def _poll(self) -> None:
        if self._left:
            return
        self._attempt.show_life()
        if self.saving:
            self._add("saving", 1)
        # In this order, since `meet` changes them in the other.
        round_, name = self.round, f"request/{self._number}"
        if round_ is None:
            self._publish()
            if text := self._get(name):
                fields = json.loads(text)
                findings = tuple(map(finding_from_dict, fields.pop("findings")))
                round_ = self.round = Round(StopRequest(**fields, findings=findings))
                self._vote(name, self.position() + 1)
        if round_ and not round_.decided.is_set():
            joined = self._add("joined", 0)  # 0 in the store of a group that has replaced ours
            # A rank joins at its first step, which may come a little after another's first request.
            may_join = joined < self._ranks and time.monotonic() < self._opened_at + BRIEF_SECONDS
            answered = joined and not may_join and self._add(f"{name}/votes", 0) >= joined - self._add("left", 0)
            if answered or not joined or time.monotonic() > round_.since + TIMEOUT_SECONDS:
                highest = self._get(f"{name}/highest") if answered else None
                round_.target, round_.since = int(self._settle(f"{name}/target", highest or "0")), time.monotonic()
                round_.decided.set()

    def _vote(self, name: str, position: int) -> None:
        highest = ""
        while int(highest or -1) < position:
            highest = self._store().compare_set(self._key(f"{name}/highest"), highest, str(position)).decode()
        self._add(f"{name}/votes", 1)

    def _publish(self) -> None:
        used, rate = self.own
        own = round(used / MIB) * _RATES + min(max(0, round(rate)), _RATES >> 6)
        name, change, self._published = f"host/{self._host}", own - self._published, own
        total = self._add(name, change) if change else int(self._get(name) or 0)  # a FileStore logs each add
        mebibytes, rates = divmod(max(0, total - own), _RATES)
        self.neighbours = (mebibytes * MIB, rates)

    def _turn(self, about: str) -> int:
        """How many ranks, this one included, have raised this matter as often as this one now has."""
        digest = hashlib.sha256(about.encode(errors="replace")).hexdigest()[:16]
        self._raised[digest] += 1
        return self._add(f"raised/{digest}/{self._raised[digest]}", 1)

    def _ask(self, question: Callable[[], T], seconds: float, default: T) -> T:
        """Run on the channel's thread: a store whose host has hung would block its caller for many minutes."""
        answers: queue.SimpleQueue[T] = queue.SimpleQueue()
        if not self._broken:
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
            time.sleep(self._retry)
        return None

    @staticmethod
    def _store() -> Any:
        # Fetched each time: a kept store would keep its port open after the group is destroyed.
        return torch_private.default_store()

    def _key(self, name: str) -> str:
        return f"{self._attempt.prefix}/{name}"

    def _add(self, name: str, amount: int) -> int:
        return int(self._store().add(self._key(name), amount))

    def _get(self, name: str) -> str | None:
        store, key = self._store(), self._key(name)
        return store.get(key).decode() if store.check([key]) else None

    def _settle(self, name: str, value: str) -> str:
        return str(self._store().compare_set(self._key(name), "", value).decode())
