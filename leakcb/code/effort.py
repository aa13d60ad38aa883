"""A bound on the work of reading code. It is a count, so that a busy machine reads as much as an idle one."""

from __future__ import annotations

from leakcb.support import pause

# A unit is about a microsecond of work.
_UNITS = 600_000
_UNITS_BETWEEN_CLOCK_READINGS = 5000
STATEMENT_COST = 4
"""What it costs to look at one statement or one node of an expression."""


class UnreadCodeError(Exception):
    """The effort is used up, or the code cannot be decoded. Whatever was being asked is unknown."""


class Effort:
    """An allowance of work, and how much of it is spent."""

    def __init__(self, units: int = _UNITS) -> None:
        self._units = units
        self._spent = 0
        self._clock_read_at = 0

    @property
    def share_spent(self) -> float:
        return self._spent / self._units

    def spend(self, units: int) -> None:
        """Call before the work. Work that does not fit costs nothing, so smaller work may still follow it."""
        spent = self._spent + units
        if spent > self._units:
            raise UnreadCodeError
        if spent > self._clock_read_at + _UNITS_BETWEEN_CLOCK_READINGS:
            if pause.is_over():
                raise UnreadCodeError
            self._clock_read_at = spent
        self._spent = spent
