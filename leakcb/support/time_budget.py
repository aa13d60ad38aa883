"""Keeps each kind of work to its share of the wall time."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator

# Private, so that the user's random state is untouched.
_jitter = random.Random(0)


def jitter() -> float:
    """A factor around 1 for gaps between readings: a fixed stride can alias a sawtooth into a ramp."""
    return 0.6 + 0.8 * _jitter.random()


class Ration:
    """A token bucket of seconds: it starts with `credit`, earns `share` of the time, and never holds more."""

    def __init__(self, share: float, credit: float) -> None:
        self._share, self._most = share, credit
        self._credit, self._at = credit, time.perf_counter()
        self.rested_at = 0.0
        """When the last piece of work will have been earned back."""

    def balance(self, now: float) -> float:
        return min(self._most, self._credit + (now - self._at) * self._share)

    def charge(self, seconds: float) -> None:
        now = time.perf_counter()
        self._credit, self._at = self.balance(now) - seconds, now
        self.rested_at = now + (seconds * jitter() + max(0.0, -self._credit - seconds)) / self._share

    def fullness(self, now: float) -> float:
        return self.balance(now) / self._most

    def refill(self, donor: Ration) -> bool:
        """From a larger ration, which keeps half of its own."""
        now = time.perf_counter()
        if donor.fullness(now) <= 0.5:
            return False
        donor.charge(self._most - self.balance(now))
        self._credit, self._at = self._most, now
        return True

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start, cpu = time.perf_counter(), time.thread_time()
        try:
            yield
        finally:
            wall = time.perf_counter() - start
            # Time spent preempted is not ours, but some systems count CPU time in coarse ticks.
            self.charge(wall if wall < 1e-3 else min(wall, time.thread_time() - cpu or wall))


class Cadence:
    """Work that is due when it has been earned back, and sooner, every few steps, while the credit lasts."""

    def __init__(self, share: float, credit: float, *, gap: int, thinning: int) -> None:
        self.ration = Ration(share, credit)
        self._gap, self._thinning = gap, thinning
        self.next_step = self._usual_step = 0

    def due(self, step: int, now: float) -> bool:
        return now >= self.ration.rested_at or (step >= self.next_step and self.ration.balance(now) > 0)

    def done(self, step: int, since: int = 0) -> None:
        # The gaps widen as the credit shrinks, so that a slow machine reads less often and does not go blind.
        thrift = max(0.05, self.ration.fullness(time.perf_counter())) ** -1.5
        gap = max(self._gap, round((step - since) / self._thinning * jitter()))
        self._usual_step, self.next_step = step + gap, step + max(gap, round(thrift * jitter()))

    def refill(self, donor: Ration) -> None:
        if self.ration.refill(donor):
            self.next_step = min(self.next_step, self._usual_step)
