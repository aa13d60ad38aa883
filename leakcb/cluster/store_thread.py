"""The thread that makes a channel's calls to the store, since a store whose host has hung blocks for many minutes."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from leakcb.support import threads

# A caller that waits for the thread checks this often whether the store has failed.
WAKE_SECONDS = 0.05
# Polling may take this share of a core, unless that would put the polls further apart than `_MAX_POLL_SECONDS`.
_CPU_SHARE = 0.001
_MAX_POLL_SECONDS = 2.0

T = TypeVar("T")


class StoreThread:
    """Runs its callers' questions, and calls `poll` between them: seldom, or often for as long as `is_urgent`."""

    def __init__(self, ranks: int, poll: Callable[[], None], is_urgent: Callable[[], bool]) -> None:
        # However many ranks there are, the store gets about a thousand polls a second, and ten times that if urgent.
        self._poll_seconds = max(0.2, ranks / 1000)
        self.retry_seconds = max(0.01, ranks / 10_000)
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._broken = False
        self._ident: int | None = None
        self._stopped = threading.Event()
        threads.start(lambda: self._serve(poll, is_urgent))

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._ident

    def ask(self, question: Callable[[], T], seconds: float, default: T) -> T:
        """Run `question` on the thread. Return `default` if the store has failed, or does not answer in time."""
        answers: queue.SimpleQueue[T] = queue.SimpleQueue()
        if not self._broken:
            self._jobs.put(lambda: answers.put(question()))
        deadline = time.monotonic() + seconds
        while self._may_wait(deadline):
            with contextlib.suppress(queue.Empty):
                return answers.get(timeout=WAKE_SECONDS)
        return default

    def ask_until_answered(self, question: Callable[[], T | None], seconds: float) -> T | None:
        """Ask again for as long as the answer is None."""
        deadline = time.monotonic() + seconds
        while self._may_wait(deadline):
            answer = self.ask(question, deadline - time.monotonic(), None)
            if answer is not None:
                return answer
            time.sleep(self.retry_seconds)
        return None

    def wait_or_give_up(self, event: threading.Event, seconds: float) -> None:
        """Wait for a poll to set `event`. If none does in time, the store is taken to have hung for good."""
        deadline = time.monotonic() + seconds
        while self._may_wait(deadline):
            if event.wait(WAKE_SECONDS):
                return
        self._broken = True

    def stop_after(self, job: Callable[[], object]) -> None:
        """It does not wait, so the thread itself may call it."""
        self._jobs.put(job)
        self._jobs.put(None)

    def stop(self, seconds: float) -> None:
        self._jobs.put(None)
        if not self._broken:
            self._stopped.wait(seconds)

    def _may_wait(self, deadline: float) -> bool:
        return not self._broken and time.monotonic() < deadline

    def _serve(self, poll: Callable[[], None], is_urgent: Callable[[], bool]) -> None:
        self._ident = threading.get_ident()
        next_poll = time.monotonic() + self._poll_seconds
        try:
            while True:
                try:
                    job = self._jobs.get(timeout=max(0.0, next_poll - time.monotonic()))
                except queue.Empty:
                    start = time.thread_time()
                    poll()
                    affordable = min(_MAX_POLL_SECONDS, (time.thread_time() - start) / _CPU_SHARE)
                    next_poll = time.monotonic() + max(self._poll_seconds, affordable)
                else:
                    if job is None:
                        return
                    job()
                if is_urgent():
                    next_poll = min(next_poll, time.monotonic() + self.retry_seconds)
        except Exception:  # The store's host has gone, or the group was destroyed. This is never the main thread.
            self._broken = True
        finally:
            self._ident = None
            self._stopped.set()
