"""Keeps leakcb's work to a small share of the run's time."""

from __future__ import annotations

import random

from leakcb.support.clock import Clock

NEVER = 1 << 62
# Work that runs ahead of its share takes at most this part of a full budget per step, so costly work thins out first.
# The part shrinks as the budget empties, so that a slow machine reads less often and does not go blind.
_SHARE_OF_BALANCE = 0.003
# Private, so that the user's random state is untouched.
_random = random.Random(0)


class TimeBudget:
    """A token bucket of seconds: it starts with `credit`, earns `share` of the time, and never holds more."""

    def __init__(self, clock: Clock, share: float, credit: float) -> None:
        self._clock, self._share, self.credit = clock, share, credit
        self._balance, self._at = credit, clock.now()

    @property
    def balance(self) -> float:
        return min(self.credit, self._balance + (self._clock.now() - self._at) * self._share)

    def charge(self, seconds: float) -> None:
        self._balance, self._at = self.balance - seconds, self._clock.now()


class Budgets:
    """All that a run may spend beyond its throttles' own shares: under a second at first, five more on suspicion."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.readings = TimeBudget(clock, 0.0003, 0.3)
        # Workers must be read a few times before anything is suspected, however much the other readings have cost.
        self.workers = TimeBudget(clock, 0.0001, 0.3)
        self.inspections = TimeBudget(clock, 0.0008, 0.2)
        self.suspicion = TimeBudget(clock, 0.002, 3.0)

    def for_readings(self, *, suspicious: bool, workers: bool = False) -> TimeBudget:
        """Readings leave half of the budget for suspicion to the inspections."""
        if suspicious and self.suspicion.balance > self.suspicion.credit / 2:
            return self.suspicion
        return self.workers if workers else self.readings


class Throttle:
    """Paces one kind of repeated work. It is due once `share` of the time has paid for its last run.

    While a budget lasts it is due sooner: every `gap` steps at first, and then every `thinning`-th of the steps so far.
    However cheap it is, time alone makes it due only after `rest` seconds.
    """

    def __init__(
        self, clock: Clock, usual_seconds: float, share: float, *, gap: int, thinning: int, rest: float = 0.0
    ) -> None:
        self._clock, self.usual_seconds, self._share = clock, usual_seconds, share
        self._gap, self._thinning, self._rest = gap, thinning, rest
        # The lesser of the last two costs counts, since a first or preempted run says little about the next.
        self._costs = (usual_seconds, usual_seconds)
        self._last_step, self._steps_apart, self._jitter = -NEVER, 0, 1.0
        self.due_time = clock.now()

    @property
    def cost(self) -> float:
        return min(self._costs)

    def due_step(self, budget: TimeBudget) -> int:
        balance = budget.balance
        if balance <= 0:
            return NEVER
        affordable = round(self.cost * self._jitter / (balance * _SHARE_OF_BALANCE * balance / budget.credit))
        return self._last_step + max(self._steps_apart, affordable)

    def is_due(self, step: int, budget: TimeBudget) -> bool:
        # A new stage counts its steps from 0.
        return self._clock.now() >= self.due_time or step >= self.due_step(budget) or step < self._last_step

    def done(self, step: int, cost: float, budget: TimeBudget, *, since: int = 0) -> None:
        """`since` is the step from which to count the steps so far."""
        now = self._clock.now()
        if now - cost < self.due_time:
            budget.charge(cost)
        # A fixed stride can alias a sawtooth into a ramp.
        self._jitter = 0.6 + 0.8 * _random.random()
        self._costs, self._last_step = (self._costs[1], cost), step
        self._steps_apart = max(self._gap, round((step - since) / self._thinning * self._jitter))
        self.due_time = now + max(self._rest, cost * self._jitter / self._share)
