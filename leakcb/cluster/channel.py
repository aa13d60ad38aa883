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

from leakcb.cluster.attempts import AttemptStore
from leakcb.model.findings import finding_from_dict
from leakcb.model.sizes import MIB
from leakcb.policy.runner import StopRequest
from leakcb.support import threads, torch_private

# A rank waits this long for the others to answer, and briefly for the store alone.
TIMEOUT_SECONDS = 30.0
BRIEF_SECONDS = 5.0
# A request that the run can do without waits no longer than this.
_OPTIONAL_SECONDS = 1.0
# A rank that has stopped waits at most this long for the others' checkpoint.
_SAVING_SECONDS = 1800.0
# Only the first ranks to have the same finding print it.
_PRINTING_RANKS = 2
# Polling may take this share of a core, unless that would make polls further apart than the given seconds.
_CPU_SHARE, _MAX_POLL_SECONDS = 0.001, 2.0
# A caller that waits for the thread checks this often whether the store has failed.
_WAKE_SECONDS = 0.05
# One counter sums the ranks of a host. It holds the MiB in use times `_RATES`, plus the bytes per step, which are
# capped so that 64 ranks cannot carry over into the MiB.
_RATES = 1 << 36
_MAX_RATE = _RATES // 64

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


@dataclasses.dataclass
class Round:
    """One request, from this rank's vote to the meeting."""

    request: StopRequest
    since: float = dataclasses.field(default_factory=time.monotonic)
    target: int = 0
    """The agreed position; 0 if some rank did not answer."""
    decided: threading.Event = dataclasses.field(default_factory=threading.Event)


class Channel:
    """One rank's connection to the others, for the length of one stage."""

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
        # The store is fetched each time, since a kept store would keep its port open after the group is destroyed.
        self._keys = AttemptStore(torch_private.default_store, rank, ranks)
        self._raised: Counter[str] = Counter()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._broken = self._left = False
        # However many ranks there are, the store gets about a thousand polls a second, and ten times that in a round.
        self._interval, self._retry = max(0.2, ranks / 1000), max(0.01, ranks / 10_000)
        self._thread: int | None = None
        self._stopped = threading.Event()
        threads.start(self._serve)
        # The n-th channel of each rank talks to the n-th of the others.
        opened = _channels_opened.setdefault(_group(), Counter())
        opened[stage, rank] += 1
        name = f"{stage}/{opened[stage, rank]}"
        self._ask(lambda: self._join(name), BRIEF_SECONDS, None)

    def first(self, name: str, value: str | None) -> str | None:
        """The value that was offered first. A rank without one waits for it."""
        if value is None:
            return self._until(lambda: self._keys.get(name), TIMEOUT_SECONDS)
        return self._ask(lambda: self._keys.compare_set(name, value), BRIEF_SECONDS, value)

    def may_print(self, about: str) -> bool:
        return self._ask(lambda: self._turn(about), _OPTIONAL_SECONDS, 1) <= _PRINTING_RANKS

    def count(self, name: str, amount: int = 0) -> int:
        return self._ask(lambda: self._keys.add(name, amount), _OPTIONAL_SECONDS, 0)

    def total(self, name: str, amount: int) -> int | None:
        """The sum of every rank's amount, for ranks that have just met. None if some did not give theirs."""
        name = f"total/{self._number}/{name}"
        self._ask(lambda: (self._keys.add(name, amount), self._keys.add(f"{name}/given", 1)), BRIEF_SECONDS, None)
        complete = self._wait_for_all(f"{name}/given", TIMEOUT_SECONDS)
        # The first rank to have an answer gives it to all, so that a timeout cannot split them.
        answer = self._ask(
            lambda: self._keys.compare_set(f"{name}/sum", str(self._keys.add(name, 0)) if complete else "none"),
            TIMEOUT_SECONDS,
            "none",
        )
        return None if answer == "none" else int(answer)

    def exchange(self) -> None:
        """Publish `own` and fetch `neighbours` now, as memory can fill between two polls."""
        self._ask(self._publish, _OPTIONAL_SECONDS, None)

    def propose(self, request: StopRequest) -> bool:
        """Return false if the store cannot be reached, so that this rank must act alone."""

        def post() -> bool:
            # Only the first rank posts, so that one leak on a thousand ranks leads to one checkpoint.
            if self._turn(f"request {request.about}") == 1:
                text = json.dumps(dataclasses.asdict(request))
                self._keys.set(f"request/{self._keys.add('requests', 1)}", text)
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
            joined = self._keys.add("joined", 0)
            came = self._keys.add(name, 0) >= (self._ranks if everyone else joined)
            hopeless = self._keys.add("left", 0) or (everyone and joined < self._ranks) or time.monotonic() > deadline
            if not came and not hopeless:
                return self._keys.get(f"{name}/all")
            who = "incomplete" if not came else "everyone" if joined >= self._ranks else "watchers"
            return self._keys.compare_set(f"{name}/all", who)

        self.count(name, int(seconds > 0))
        # A rank that has been counted waits longer for a slow store, as the others may be saving.
        answer = self._until(outcome, seconds + (TIMEOUT_SECONDS if seconds else BRIEF_SECONDS))
        self._number += 1
        self.round = None
        # A request to stop may be waiting behind one to save, and memory can fill before the next poll.
        self._ask(self._poll, _OPTIONAL_SECONDS, None)
        return cast(Attendance, answer or "incomplete")

    def end_save(self, *, failed: bool) -> None:
        """Tell the others that this rank is out of the save. If it failed here, wait until they are out too."""
        name = f"saved/{self._number}"
        if failed:
            self.count(f"{name}/failed", 1)
        self.count(name, 1)
        if failed:
            self.others_stuck = not self._wait_for_all(name, TIMEOUT_SECONDS)

    def all_saved(self) -> bool:
        """Wait for the others to come out of the save, and return whether it has worked for all of them."""
        name = f"saved/{self._number}"
        self.saving = False  # This rank must not wait for its own heartbeat.
        ended = self._outwait_saving(name)
        self.saving = True
        return ended and not self.count(f"{name}/failed")

    def close(self, *, linger: bool = False) -> None:
        """`linger` waits for the others' files and checkpoint: a launcher kills them once one rank has failed."""
        if threading.get_ident() == self._thread:  # A garbage collection here has finalised the monitor.
            self._jobs.put(self._leave)
            self._jobs.put(None)
            return
        try:
            self._ask(self._leave, _OPTIONAL_SECONDS, None)
            if linger:
                self._outwait_saving("left")
        finally:
            self._jobs.put(None)
        self._stopped.wait(0 if self._broken else _OPTIONAL_SECONDS)

    def _wait_for_all(self, name: str, seconds: float) -> bool:
        """Return whether every rank that joined has added itself to the counter `name` in time."""
        return bool(self._until(lambda: self._keys.add(name, 0) >= self._keys.add("joined", 0) or None, seconds))

    def _outwait_saving(self, name: str) -> bool:
        """As `_wait_for_all`, for as long as some rank is saving."""
        # A saving rank counts up a heartbeat. A save that holds the GIL can miss a few beats, so the wait is long.
        beats, seconds, deadline = 0, BRIEF_SECONDS, time.monotonic() + _SAVING_SECONDS
        while not self._wait_for_all(name, seconds):
            before, beats, seconds = beats, self.count("saving"), TIMEOUT_SECONDS
            if beats <= before or self.others_stuck or time.monotonic() > deadline:
                return False
        return True

    def _serve(self) -> None:
        self._thread = threading.get_ident()
        next_poll = time.monotonic() + self._interval
        try:
            while True:
                try:
                    job = self._jobs.get(timeout=max(0.0, next_poll - time.monotonic()))
                except queue.Empty:
                    start = time.thread_time()
                    self._poll()
                    affordable = min(_MAX_POLL_SECONDS, (time.thread_time() - start) / _CPU_SHARE)
                    next_poll = time.monotonic() + max(self._interval, affordable)
                else:
                    if job is None:
                        return
                    job()
                if (round_ := self.round) and not round_.decided.is_set():
                    next_poll = min(next_poll, time.monotonic() + self._retry)
        except Exception:  # The store's host has gone, or the group was destroyed. This is never the main thread.
            self._broken = True
            if round_ := self.round:
                round_.decided.set()
        finally:
            self._thread = None
            self._stopped.set()

    def _join(self, name: str) -> None:
        self._keys.join(name, TIMEOUT_SECONDS, max(_WAKE_SECONDS, self._retry))
        self._poll()

    def _leave(self) -> None:
        self.own, self.saving, self._left = (0.0, 0.0), False, True
        self.position = lambda: 0
        self._publish()
        self._keys.add("left", 1)

    def _poll(self) -> None:
        if self._left:
            return
        self._keys.show_life()
        if self.saving:
            self._keys.add("saving", 1)
        # The round is read before the number, since `meet` changes them in the opposite order on another thread.
        round_, name = self.round, f"request/{self._number}"
        if round_ is None:
            self._publish()
            if text := self._keys.get(name):
                fields = json.loads(text)
                findings = tuple(map(finding_from_dict, fields.pop("findings")))
                round_ = self.round = Round(StopRequest(**fields, findings=findings))
                self._vote(name, self.position() + 1)
        if round_ and not round_.decided.is_set():
            joined = self._keys.add("joined", 0)  # This is 0 if another process group has replaced ours.
            # A rank joins at its first step, which may come a little after another's first request.
            may_join = joined < self._ranks and time.monotonic() < self._opened_at + BRIEF_SECONDS
            settled = joined and not may_join
            answered = settled and self._keys.add(f"{name}/votes", 0) >= joined - self._keys.add("left", 0)
            if answered or not joined or time.monotonic() > round_.since + TIMEOUT_SECONDS:
                highest = self._keys.get(f"{name}/highest") if answered else None
                round_.target = int(self._keys.compare_set(f"{name}/target", highest or "0"))
                round_.since = time.monotonic()
                round_.decided.set()

    def _vote(self, name: str, position: int) -> None:
        highest = ""
        while int(highest or -1) < position:
            highest = self._keys.compare_set(f"{name}/highest", str(position), highest)
        self._keys.add(f"{name}/votes", 1)

    def _publish(self) -> None:
        used, rate = self.own
        own = round(used / MIB) * _RATES + min(max(0, round(rate)), _MAX_RATE)
        name, change, self._published = f"host/{self._host}", own - self._published, own
        total = self._keys.add(name, change) if change else self._keys.count(name)
        mebibytes, rates = divmod(max(0, total - own), _RATES)
        self.neighbours = (mebibytes * MIB, rates)

    def _turn(self, about: str) -> int:
        """How many ranks, this one included, have raised this matter as often as this one now has."""
        digest = hashlib.sha256(about.encode(errors="replace")).hexdigest()[:16]
        self._raised[digest] += 1
        return self._keys.add(f"raised/{digest}/{self._raised[digest]}", 1)

    def _ask(self, question: Callable[[], T], seconds: float, default: T) -> T:
        """Run on the channel's thread: a store whose host has hung would block its caller for many minutes."""
        answers: queue.SimpleQueue[T] = queue.SimpleQueue()
        if not self._broken:
            self._jobs.put(lambda: answers.put(question()))
        deadline = time.monotonic() + seconds
        while not self._broken and time.monotonic() < deadline:
            try:
                return answers.get(timeout=_WAKE_SECONDS)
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
