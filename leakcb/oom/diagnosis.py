"""`Diagnosis`: what the test for one cause gives, and the one function that prints it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from leakcb.leaks.verdict import Verdict
from leakcb.model.findings import row
from leakcb.oom.repairs.wording import Repair

# A cause counts from the first share of the memory. One holder is the whole cause from the second.
NOTABLE_SHARE = 0.1
MAIN_SHARE = 0.25

Row = tuple[str, str]
"""A label and its text."""


class Diagnosis(NamedTuple):
    """`cause` is one of those that docs/out-of-memory.md lists."""

    cause: str
    headline: str
    repairs: Sequence[Repair] = ()
    details: Sequence[Row] = ()
    verdict: Verdict | None = None
    """The verdict on the growth, if memory grew."""

    @property
    def rows(self) -> list[Row]:
        """A row without a label continues the one before it."""
        rows = [(label, text) for label, text in self.details if text]
        return rows + [("" if index else "Fix", str(repair)) for index, repair in enumerate(self.repairs)]

    def __str__(self) -> str:
        return self.headline + "".join(row(label, text) for label, text in self.rows)
