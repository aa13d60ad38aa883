"""When to look at the heap: rarely while all is calm, often while something is being settled."""

from __future__ import annotations

import time

from leakcb.detection.curves import Curves
from leakcb.detection.series import Position
from leakcb.diagnosis.suspects import Suspect
from leakcb.support.time_budget import Ration

_FIRST_LOOK = 4
_LOOKS_AFTER_ALERT = 6
_WAITING_SECONDS = 30
_URGENT_LOOKS = 8


class Rations:
    """One set serves all stages of a run."""

    def __init__(self) -> None:
        self.calm = Ration(0.001, 0.15)
        self.alert = Ration(0.002, 3.0)
        # Apart, so that a few slow searches do not starve the quick looks that reach the verdict.
        self.searches = Ration(0.0005, 2.0)
        self.rounds = Ration(0.002, 0.3)
        self.loggers = Ration(0.0005, 0.02)


class Schedule:
    def __init__(self, rations: Rations) -> None:
        self._rations = rations
        self.next_step = _FIRST_LOOK
        self._next_epoch = self._next_pass = 1
        self._next_time = float("inf")
        self._alerts: dict[str, tuple[float, int]] = {}
        self._since = self._owed = 0
        self.busy = self._lingers = False
        self._open_until_pass = -1
        self._urgent_left = _URGENT_LOOKS

    @property
    def ration(self) -> Ration:
        alert = self._rations.alert
        return alert if (self.busy or self._lingers) and alert.balance(time.perf_counter()) > 0 else self._rations.calm

    def notice(self, at: Position, curves: Curves) -> None:
        """Growth that is new, or much faster than before, starts a run of looks."""
        for gauge, growth in curves.growing().items():
            rate, step = self._alerts.get(gauge, (0.0, 0))
            faster = growth.rate > 1.7 * rate
            if faster or at.step > 4 * step:
                self._alerts[gauge] = (growth.rate, at.step)
                # Old growth that is already being followed needs no fresh start, which would cost dozens of looks.
                if not self._owed and (faster or not self.busy):
                    self._since, self.next_step = max(growth.since, at.step - 200), at.step
                self._owed, self.busy = _LOOKS_AFTER_ALERT, True

    def due(self, at: Position, *, urgent: bool) -> bool:
        if urgent and self._urgent_left:
            self._urgent_left -= 1
            return True
        # Validation within an epoch has its own boundaries.
        resumed = at.passes >= self._next_pass and at.passes > 2 * at.epoch + 1 and at.phase == "train"
        return self.wants(at.step, at.time, resumed or (at.boundary and at.epoch >= self._next_epoch))

    def wants(self, step: int, now: float, boundary: bool) -> bool:
        return (boundary or step >= self.next_step or now >= self._next_time) and self.ration.balance(now) > 0

    def looked(self, at: Position, suspects: list[Suspect], *, pending: bool, doubtful: bool) -> None:
        """`doubtful` is true while a finding may be about to resolve."""
        self._owed = max(0, self._owed - 1)
        open_ = [each for each in suspects if each.verdict in ("growing", "waiting")]
        was_busy, self.busy = self.busy, bool(pending or self._owed or open_ or doubtful)
        # What validation gathers rests while training goes on, and is settled only by the next few passes.
        self._open_until_pass = at.passes + 3 if open_ else self._open_until_pass
        self._lingers = 0 < at.passes <= self._open_until_pass
        if self.busy and not was_busy:
            self._since = min((each.since.step for each in suspects), default=at.step // 2)
        age = at.step - self._since
        if self.busy:
            gap = max(4, age // (9 if pending or self._owed else 6))
        else:
            gap = max(8, age // 2) if any(each.verdict == "leak" for each in suspects) else at.step
        self.next_step = at.step + gap
        self._next_time = at.time + _WAITING_SECONDS if open_ else float("inf")
        if at.phase == "train":
            self._next_pass = at.passes + max(1, at.passes // 4)
        if at.boundary:
            self._next_epoch = at.epoch + max(1, at.epoch // (8 if self.busy else 2))
        elif self.busy and not was_busy:
            self._next_epoch = at.epoch + 1
