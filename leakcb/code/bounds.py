"""Checks a holder's limits against what they read from one inspection to the next.

A bound is a test that is on course to flip. It predicts where growth stops, and is void once growth has gone past that.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leakcb.code.holder_usage import HolderUsage, Removal
from leakcb.code.limits import Form, Limit
from leakcb.code.sighting import LimitReading, Sighting
from leakcb.support.frames import Line

_MOST_READINGS = 12
# A loss or a score may approach its threshold a few times by chance, so a test of one needs this many readings.
_READINGS_OF_A_SCORE = 4


class State(enum.Enum):
    """What a limit's readings show."""

    ON_COURSE = enum.auto()
    PENDING = enum.auto()
    """There are too few readings yet."""
    UNREADABLE = enum.auto()
    OFF_COURSE = enum.auto()
    PASSED = enum.auto()


class Course(NamedTuple):
    """A limit's state, and the steps until it flips if it is on course."""

    state: State
    steps: float = 0


@dataclass(frozen=True)
class BoundStatus:
    """What the code will do about a holder's growth. With no field set, it will do nothing."""

    bounded: bool = False
    flushed: bool = False
    """Whether the bound is a removal that comes now and then, and not a size."""
    steps: float | None = None
    """How long it will go on growing, if it is bounded."""
    pending: bool = False
    """A few more inspections will tell."""
    doubtful: bool = False
    """There is a limit that cannot be read."""
    removal_expected: bool = False
    """There is a removal that may yet come."""
    period: float | None = 1
    """The epochs that may pass before it does; None if that is unknown."""
    failed: bool = False
    """There is code to limit or clear it, which does not."""
    strands: bool = False
    """That code takes out newer entries and leaves the older ones, so the holder is not nearing a balance."""


class Bounds:
    """The readings of one holder's limits."""

    def __init__(self) -> None:
        self._readings: dict[Hashable, list[LimitReading]] = {}

    def note(self, limit: Limit, reading: LimitReading) -> None:
        """A reading counts only if the holder has changed, so that a holder that is full stays bounded."""
        readings = self._readings.setdefault(limit.key, [])
        if readings and readings[-1].is_complete and reading.size == readings[-1].size:
            return
        if reading.is_complete:
            readings[:] = [each for each in readings if each.is_complete]
        readings.append(reading)
        del readings[1 : len(readings) - _MOST_READINGS]

    def bound_status(
        self, usage: HolderUsage, seen: Sighting, since: int, now: int, rate: float, *, watching: bool, known: bool
    ) -> BoundStatus:
        """`since` is when the growth began, and `rate` its items per step. `watching` says that a trace is to come.

        For a holder that is `known` to pile up in its library, that library's own tests count only if they are seen
        to be on course for a size or a period.
        """
        courses = {}
        by_state: dict[State, list[Limit]] = {state: [] for state in State}
        for limit in usage.all_limits:
            readings = [each for each in self._readings.get(limit.key, ()) if each.step >= since]
            traced = seen.readings.get(limit.key, ())
            course = courses[limit.key] = _course(limit, readings, traced, now, rate, watching=watching)
            if not known or limit.routine.is_users or _is_capacity(limit, course):
                by_state[course.state].append(limit)
        if by_state[State.ON_COURSE]:
            first = min(by_state[State.ON_COURSE], key=lambda limit: courses[limit.key].steps)
            return _bounded_by(first, courses[first.key].steps, usage)

        # What ran before this growth began may well have cleared the growth before it.
        # A table's entries are removed one by one, which clears nothing.
        removes_one = usage.keyed and seen.fell and not any(each.whole or each.limits for each in usage.removals)
        ran = seen.ran if seen.step >= since or removes_one else frozenset()
        removals = [each for each in usage.removals if not (known and each.up_to_library)]
        if seen.fell and any(each.line in ran and not each.whole for each in removals):
            # It grew although one line takes entries out, so other lines that do the same are not believed.
            removals = [each for each in removals if each.whole or each.limits or each.line in ran]
        # A removal that ran without stopping the growth has failed, unless its limit may have kept it from removing.
        untried = [each for each in removals if each.line not in ran or (each.limits and not (each.whole or seen.fell))]
        periods = [self._period(each, courses, ran) for each in untried]
        periods = [period for period in periods if period != 0]
        guards = {limit.key for limit in usage.limits}
        unread = by_state[State.UNREADABLE]
        return BoundStatus(
            pending=bool(by_state[State.PENDING]),
            doubtful=any(self._may_bound(limit, seen, guards_growth=limit.key in guards) for limit in unread),
            removal_expected=bool(periods),
            period=None if None in periods else max(filter(None, periods), default=1),
            failed=usage.disabled or len(periods) < len(removals),
        )

    def _may_bound(self, limit: Limit, seen: Sighting, *, guards_growth: bool) -> bool:
        """A test that could not be read may be a bound, unless it was seen to be one that picks among the data."""
        if limit.measures or limit.form is Form.OLDEST:
            return True
        if not guards_growth:
            return False
        readings = [*self._readings.get(limit.key, ()), *seen.readings.get(limit.key, ())]
        return limit.counts or not any(each.tests_data for each in readings)

    def _period(self, removal: Removal, courses: Mapping[Hashable, Course], ran: Container[Line]) -> float | None:
        """The epochs within which a removal should have come; 0 if it has had its chance, None if that is unknown."""
        period: float | None = 1
        for limit in removal.limits:
            state = courses[limit.key].state
            readings = self._readings.get(limit.key)
            right = readings[-1].right if readings else None
            # A size that is tested only at an epoch's end may be passed before then.
            tested = (limit.routine.code.co_filename, limit.line) in ran
            if state is State.PASSED and (tested or limit.form in (Form.PERIOD, Form.OLDEST) or right == math.inf):
                return 0
            if limit.form is Form.PERIOD and state is not State.OFF_COURSE:
                period = right  # A count that cannot be seen to move may be one of epochs.
            elif state is State.UNREADABLE:
                return None
        return period


def _bounded_by(limit: Limit, steps: float, usage: HolderUsage) -> BoundStatus:
    clearing = (each for removal in usage.removals if removal.whole for each in removal.limits)
    flushed = not limit.measures and any(each.key == limit.key for each in clearing)
    return BoundStatus(bounded=True, flushed=flushed, steps=None if math.isinf(steps) else steps)


def _is_capacity(limit: Limit, course: Course) -> bool:
    return limit.form is not Form.COUNT and course.state in (State.ON_COURSE, State.PENDING)


def _course(
    limit: Limit, own: Sequence[LimitReading], traced: Sequence[LimitReading], now: int, rate: float, *, watching: bool
) -> Course:
    """`own` are the readings of inspections. Those of a trace serve for variables that exist only inside a call."""
    if not own:
        return Course(State.PENDING)
    if own[-1].is_complete:
        return _judge(limit, own, rate)
    if not traced or not traced[-1].is_complete:
        return Course(State.PENDING if watching and not traced else State.UNREADABLE)
    if limit.form is Form.LENGTH and traced[0].right == traced[-1].right:
        return _length([each._replace(left=each.size, right=traced[-1].right) for each in own], rate)
    state, steps = _judge(limit, [each for each in traced if each.is_complete], rate)
    if state is State.ON_COURSE:
        # Two changes well after the predicted step show that the growth has gone past it.
        end = traced[-1].step + steps
        margin = (end - traced[0].step) / 4
        late = [each for each in own if each.step > end + margin]
        return Course(State.PASSED) if len(late) >= 2 else Course(state, max(0.0, end - now))
    return Course(State.UNREADABLE if state is State.PENDING and not watching else state)


def _judge(limit: Limit, readings: Sequence[LimitReading], rate: float) -> Course:
    if limit.form is Form.LENGTH:
        return _length(readings, rate)
    has_fraction = float in (type(readings[-1].left), type(readings[-1].right))
    if limit.form is Form.COUNT and not limit.counts and has_fraction and len(readings) < _READINGS_OF_A_SCORE:
        return Course(State.OFF_COURSE)
    judge = _remainder if limit.form is Form.PERIOD else _gap
    course = judge(readings)
    if course.state is State.ON_COURSE:
        return course
    if limit.form is Form.SIZE and _is_tightening(readings):
        return Course(State.PENDING)
    # The last reading may be from after the limit was reached, so it cannot void the limit by itself.
    before = judge(readings[:-1]).state
    return Course(before) if before in (State.ON_COURSE, State.PENDING) else course


def _is_tightening(readings: Sequence[LimitReading]) -> bool:
    """Whether one side only falls, as each element's share of a fixed budget does when there are more elements."""
    sides = ([each.left or 0 for each in readings], [each.right or 0 for each in readings])
    return any(side[-1] < side[0] and side == sorted(side, reverse=True) for side in sides if side)


def _length(readings: Sequence[LimitReading], rate: float) -> Course:
    """For a test of the holder's length against the most that it may have."""
    items = readings[-1].left or 0
    most = abs(readings[-1].right or 0)
    if math.isinf(most) or items > 2 * most + 16:
        return Course(State.PASSED)
    if len(readings) < 2:
        return Course(State.PENDING)
    if abs(readings[-2].right or 0) != most:  # The other side moves along, as an index into the holder does.
        return Course(State.OFF_COURSE)
    if all((each.left or 0) > most + 1 for each in readings[-2:]):
        return Course(State.PASSED)
    return Course(State.ON_COURSE, max(0.0, most - items) / rate if rate > 0 else math.inf)


def _gap(readings: Sequence[LimitReading]) -> Course:
    """For two numbers that must approach each other."""
    gaps = [(each.right or 0) - (each.left or 0) for each in readings]
    if gaps and not math.isfinite(gaps[-1]):
        return Course(State.PASSED)
    if len(gaps) < 2:
        return Course(State.PENDING)
    if gaps[0] < 0:
        gaps = [-gap for gap in gaps]
    if gaps[-1] < 0:
        return Course(State.PASSED)
    if gaps[-1] == gaps[0] or any(after > before for before, after in itertools.pairwise(gaps)):
        return Course(State.OFF_COURSE)
    steps = readings[-1].step - readings[0].step
    return Course(State.ON_COURSE, gaps[-1] * steps / (gaps[0] - gaps[-1]))


def _remainder(readings: Sequence[LimitReading]) -> Course:
    """For a count that must reach the next multiple of a period."""
    if len(readings) < 2:
        return Course(State.PENDING)
    counts = [each.left or 0 for each in readings]
    period = abs(readings[-1].right or 0)
    if not 0 < period < math.inf or counts[-1] - counts[0] >= period:
        return Course(State.PASSED)
    if any(after < before for before, after in itertools.pairwise(counts)):
        return Course(State.OFF_COURSE)
    if counts[-1] == counts[0]:
        return Course(State.UNREADABLE)
    steps_per_count = (readings[-1].step - readings[0].step) / (counts[-1] - counts[0])
    return Course(State.ON_COURSE, (period - counts[-1] % period) * steps_per_count)
