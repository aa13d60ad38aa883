"""When to inspect the heap: rarely while all is calm, and often while something is being settled."""

from __future__ import annotations

import math
from collections.abc import Mapping

from leakcb.detection.curves import Curves
from leakcb.leaks.inspector import Result
from leakcb.leaks.verdict import Verdict
from leakcb.model.gauges import Gauge, Memory
from leakcb.model.position import Position
from leakcb.model.sizes import MIB
from leakcb.support.time_budget import NEVER, Budgets, TimeBudget

# Fewer steps than this between inspections would show one step's noise rather than growth.
_LEAST_GAP = 4
# The gap as a share of the growth's age: while evidence is being gathered, while it waits, and once it is a leak.
_GATHERING, _WAITING, _SETTLED = 1 / 9, 1 / 6, 1 / 2
# Growth that a curve shows gets this many inspections, counting its age as no more than this many steps.
_INSPECTIONS_FOR_GROWTH, _LONGEST_AGE = 6, 200
# Growth counts as new again when it is this much faster, or the run this much longer.
_FASTER, _LONGER = 1.7, 4
_WAITING_SECONDS = 30
# A rise of this much since the last inspection is reason enough to pay for the next one.
_NOTABLE_RISES = {
    Memory.live_heap: 2 * MIB,
    Memory.used: 8 * MIB,
    Memory.allocated: 8 * MIB,
    Memory.files: 4,
    Memory.threads: 4,
}
# These are free of any budget, since the run is about to die.
_URGENT_INSPECTIONS = 8
# What validation gathers rests while training goes on, and is settled only by this many more passes.
_PASSES_TO_SETTLE = 3


class Schedule:
    """`longest_gap` is the most steps between inspections, for a run that is short on purpose."""

    def __init__(self, budgets: Budgets, longest_gap: int | None = None) -> None:
        self._budgets, self._longest_gap = budgets, longest_gap or NEVER
        self.suspicious = False
        self._follows = False
        """Whether something grows that has an excuse to be checked, or is a leak that may yet stop."""
        self._levels: Mapping[Gauge, float] = {}
        """The gauges at the last inspection."""
        self._has_risen = False
        self._next_step, self._next_time = min(_LEAST_GAP, self._longest_gap), math.inf
        self._next_epoch = self._next_pass = 1
        self._noticed: dict[Gauge, tuple[float, int]] = {}
        self._since = self._owed = 0
        self._awaits_passes, self._last_awaited_pass = False, -1
        self._urgent_left = _URGENT_INSPECTIONS

    @property
    def budget(self) -> TimeBudget:
        suspicion = self._budgets.suspicion
        drawn_on = self.suspicious or self._awaits_passes or self._follows or self._has_risen
        return suspicion if drawn_on and suspicion.balance > 0 else self._budgets.inspections

    @property
    def due_step(self) -> int:
        return self._next_step if self.budget.balance > 0 else NEVER

    def notice(self, at: Position, curves: Curves) -> None:
        """Growth that is new, or much faster than before, starts a series of inspections."""
        # Growth in a few large stairs makes no trend, and on a slow machine the calm budget is soon spent.
        levels = ((gauge, level) for gauge, level in self._levels.items() if gauge.quantity in _NOTABLE_RISES)
        self._has_risen = any(
            curves.latest.get(gauge, 0) - level >= _NOTABLE_RISES[gauge.quantity] for gauge, level in levels
        )
        for gauge, growth in curves.growing().items():
            rate, step = self._noticed.get(gauge, (0.0, 0))
            faster = growth.rate > _FASTER * rate
            if faster or at.step > _LONGER * step:
                self._noticed[gauge] = (growth.rate, at.step)
                # Old growth that is already being followed needs no fresh start, which would cost dozens more.
                if not self._owed and (faster or not self.suspicious):
                    self._since, self._next_step = max(growth.since, at.step - _LONGEST_AGE), at.step
                self._owed, self.suspicious = _INSPECTIONS_FOR_GROWTH, True

    def is_due(self, at: Position) -> bool:
        # Validation within an epoch has its own boundaries.
        resumed = at.passes >= self._next_pass and at.passes > 2 * at.epoch + 1 and at.phase == "train"
        boundary = resumed or (at.boundary and at.epoch >= self._next_epoch)
        return (boundary or at.step >= self._next_step or at.time >= self._next_time) and self.budget.balance > 0

    def take_urgent(self) -> bool:
        """Whether one more inspection may be made outside the schedule."""
        self._urgent_left -= 1
        return self._urgent_left >= 0

    def inspected(self, result: Result, *, doubtful: bool) -> None:
        """`doubtful` is true while a finding may be about to resolve."""
        at, verdicts = result.at, {each.verdict for each in result.suspects}
        self._owed, self._levels, self._has_risen = max(0, self._owed - 1), at.readings, False
        unsettled, gathering = bool(verdicts & {Verdict.GROWING, Verdict.WAITING}), result.pending or self._owed > 0
        newly = (gathering or unsettled or doubtful) and not self.suspicious
        self.suspicious = gathering or unsettled or doubtful
        if unsettled:
            self._last_awaited_pass = at.passes + _PASSES_TO_SETTLE
        self._awaits_passes = 0 < at.passes <= self._last_awaited_pass
        if newly:
            self._since = min((each.evidence.since.step for each in result.suspects), default=at.step // 2)
        age = at.step - self._since
        if self.suspicious:
            # As the budget runs low the gaps widen, so that a slow machine looks less often and does not go blind.
            suspicion = self._budgets.suspicion
            thrift = suspicion.credit / 2 / min(suspicion.credit / 2, max(suspicion.balance, suspicion.credit / 16))
            gap = max(_LEAST_GAP, int(age * thrift * (_GATHERING if gathering else _WAITING)))
        else:  # with nothing to follow, the gaps double
            gap = max(2 * _LEAST_GAP, int(age * _SETTLED)) if Verdict.LEAK in verdicts else at.step
        self._follows = bool(verdicts & {Verdict.LEAK, Verdict.EXPECTED})
        expected_ends = (
            each.evidence.behaviour.expected_end for each in result.suspects if each.verdict is Verdict.EXPECTED
        )
        # An excuse is checked once its time is up.
        ends = [
            max(int(each.steps) + _LEAST_GAP, int(age * _WAITING))
            for each in expected_ends
            if each and each.steps is not None
        ]
        self._next_step = at.step + min([gap, self._longest_gap, *ends])
        self._next_time = at.time + _WAITING_SECONDS if unsettled else math.inf
        # The boundaries that get an inspection thin out as the steps do.
        if at.phase == "train":
            self._next_pass = at.passes + max(1, at.passes // 4)
        if at.boundary:
            self._next_epoch = at.epoch + max(1, at.epoch // (8 if self.suspicious else 2))
        elif newly:
            self._next_epoch = at.epoch + 1
