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
from leakcb.support import user_code
from leakcb.support.frames import Line

_MOST_READINGS = 12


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
    steps: float | None = None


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
    cleared: bool = False
    """There is a removal that may yet come."""
    period: float | None = 1
    """The epochs that may pass before it does; None if that is unknown."""
    failed: bool = False
    """There is code to limit or clear it, which does not."""


class Bounds:
    """The readings of one holder's limits."""

    def __init__(self) -> None:
        self._readings: dict[Hashable, list[LimitReading]] = {}

    def note(self, limit: Limit, reading: LimitReading) -> None:
        """A reading counts only if the holder has changed, so that one which is full keeps its excuse."""
        readings = self._readings.setdefault(limit.key, [])
        if not readings or reading.size != readings[-1].size or None in readings[-1][1:3]:
            readings[:] = [each for each in readings if None not in each[1:3] or None in reading[1:3]]
            readings.append(reading)
            del readings[1 : len(readings) - _MOST_READINGS]

    def bound_status(
        self, usage: HolderUsage, seen: Sighting, since: int, now: int, rate: float, *, watching: bool, known: bool
    ) -> BoundStatus:
        """`since` is when the growth began, and `rate` its items per step. `watching` says that a trace is to come.

        For a holder that is `known` to pile up in its library, that library's own tests are no excuse unless they are
        seen to be on course for a size or a period.
        """
        courses = {}
        for limit in usage.all_limits:
            readings = [each for each in self._readings.get(limit.key, ()) if each.step >= since]
            courses[limit.key] = _course(limit, readings, seen.readings.get(limit.key, ()), now, rate, watching)
        guards = {limit.key for limit in usage.limits}
        every = [(limit, courses[limit.key]) for limit in usage.all_limits]
        if known:
            every = [pair for pair in every if _is_users(pair[0]) or _is_capacity(*pair)]
        if ahead := [(course.steps or 0, limit) for limit, course in every if course.state is State.ON_COURSE]:
            steps, limit = min(ahead, key=lambda pair: pair[0])
            flushed = any(each.whole and limit.key in [it.key for it in each.limits] for each in usage.removals)
            flushed &= not limit.measures
            return BoundStatus(bounded=True, flushed=flushed, steps=None if math.isinf(steps) else steps)
        # What ran before this growth began may well have cleared the growth before it.
        ran = seen.ran if seen.step >= since else frozenset()
        removals = [each for each in usage.removals if not (known and each.up_to_library)]
        if seen.fell and any(each.line in ran and not each.whole for each in removals):
            # Entries are taken out one by one, and too few of them. A second way of doing that is no more of a bound.
            removals = [each for each in removals if each.whole or each.limits or each.line in ran]
        periods = [
            0 if each.line in ran and (each.whole or seen.fell or not each.limits) else self._period(each, courses, ran)
            for each in removals
        ]
        periods = [period for period in periods if period != 0]
        unread = [limit for limit, course in every if course.state is State.UNREADABLE]
        return BoundStatus(
            pending=any(course.state is State.PENDING for _, course in every),
            doubtful=any(self._may_bound(limit, seen, guards_growth=limit.key in guards) for limit in unread),
            cleared=bool(periods),
            period=None if None in periods else max((each or 1 for each in periods), default=1),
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
            state, last = courses[limit.key].state, self._readings.get(limit.key, [LimitReading(0, None, None)])[-1]
            # A size that is tested only at an epoch's end may be passed before then.
            tested = (limit.routine.code.co_filename, limit.line) in ran
            if state is State.PASSED and (tested or limit.form in (Form.PERIOD, Form.OLDEST) or last.right == math.inf):
                return 0
            if limit.form is Form.PERIOD and state is not State.OFF_COURSE:
                period = last.right  # A count that cannot be seen to move may be one of epochs.
            elif state is State.UNREADABLE:
                return None
        return period


def _is_users(limit: Limit) -> bool:
    return user_code.is_user_file(limit.routine.code.co_filename)


def _is_capacity(limit: Limit, course: Course) -> bool:
    return limit.form is not Form.COUNT and course.state in (State.ON_COURSE, State.PENDING)


def _course(
    limit: Limit, own: Sequence[LimitReading], traced: Sequence[LimitReading], now: int, rate: float, watching: bool
) -> Course:
    """Readings from inspections are better, since they go on. Those from a trace serve for passing variables."""
    if not own:
        return Course(State.PENDING)
    if None in own[-1][1:3]:
        if not traced or None in traced[-1][1:3]:
            return Course(State.PENDING if watching and not traced else State.UNREADABLE)
        if limit.form is Form.LENGTH and traced[0].right == traced[-1].right:
            return _length([each._replace(left=each.size, right=traced[-1].right) for each in own], rate)
        state, steps = _judge(limit, [each for each in traced if None not in each[1:3]], rate)
        if state is State.ON_COURSE and steps is not None:
            # Two changes after the predicted step show that the growth has gone past it.
            end = traced[-1].step + steps
            late = [each for each in own if each.step > end + (end - traced[0].step) / 4]
            return Course(State.PASSED) if len(late) >= 2 else Course(state, max(0.0, end - now))
        return Course(State.UNREADABLE if state is State.PENDING and not watching else state)
    return _judge(limit, own, rate)


def _judge(limit: Limit, readings: Sequence[LimitReading], rate: float) -> Course:
    """The last reading may be from after the limit was reached, so it cannot void the limit by itself."""
    if limit.form is Form.LENGTH:
        return _length(readings, rate)
    if limit.form is Form.COUNT and not limit.counts and float in map(type, readings[-1][1:3]) and len(readings) < 4:
        return Course(State.OFF_COURSE)  # A loss or a score may approach its threshold a few times by chance.
    judge = _remainder if limit.form is Form.PERIOD else _gap
    course, before = judge(readings), judge(readings[:-1])
    if course.state is State.ON_COURSE or before.state not in (State.ON_COURSE, State.PENDING):
        return course
    return Course(State.ON_COURSE, 0) if before.state is State.ON_COURSE else before


def _length(readings: Sequence[LimitReading], rate: float) -> Course:
    items, most = readings[-1].left or 0, abs(readings[-1].right or 0)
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
    gaps = [(each.right or 0) - (each.left or 0) for each in readings]
    if gaps and not math.isfinite(gaps[-1]):
        return Course(State.PASSED)
    if len(gaps) < 2:
        return Course(State.PENDING)
    gaps = [-gap for gap in gaps] if gaps[0] < 0 else gaps
    if gaps[-1] < 0:
        return Course(State.PASSED)
    if gaps[-1] == gaps[0] or any(after > before for before, after in itertools.pairwise(gaps)):
        return Course(State.OFF_COURSE)
    return Course(State.ON_COURSE, gaps[-1] * (readings[-1].step - readings[0].step) / (gaps[0] - gaps[-1]))


def _remainder(readings: Sequence[LimitReading]) -> Course:
    counts, period = [each.left or 0 for each in readings], abs(readings[-1].right or 0) if readings else 0
    if len(counts) < 2:
        return Course(State.PENDING)
    if not 0 < period < math.inf or counts[-1] - counts[0] >= period:
        return Course(State.PASSED)
    if any(after < before for before, after in itertools.pairwise(counts)):
        return Course(State.OFF_COURSE)
    if counts[-1] == counts[0]:
        return Course(State.UNREADABLE)
    steps_per_count = (readings[-1].step - readings[0].step) / (counts[-1] - counts[0])
    return Course(State.ON_COURSE, (period - counts[-1] % period) * steps_per_count)
