"""A bound on the work of reading code. It is a count, so that a busy machine reads as much as an idle one."""

from __future__ import annotations

from leakcb.support import pause

BYTECODE_UNITS, SOURCE_UNITS = 600_000, 350_000
"""What one inspection may spend on each. A unit is about a microsecond of work."""
_UNITS_BETWEEN_CLOCK_READINGS = 5000


class TooMuchCodeError(Exception):
    """The effort is used up. Whatever was being read is unknown."""


class Effort:
    """An allowance of work, and how much of it is spent."""

    def __init__(self, units: int = BYTECODE_UNITS) -> None:
        self._units, self._spent = units, 0
        self._clock_read_at = 0

    @property
    def share_spent(self) -> float:
        return self._spent / self._units

    def spend(self, units: int) -> None:
        """Call before the work. Work that does not fit costs nothing, so smaller work may still follow it."""
        if self._spent + units > self._units:
            raise TooMuchCodeError
        if self._spent + units > self._clock_read_at + _UNITS_BETWEEN_CLOCK_READINGS:
            if pause.is_over():
                raise TooMuchCodeError
            self._clock_read_at = self._spent + units
        self._spent += units
