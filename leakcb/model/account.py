"""Where a stage's growth went: rows that add up to what the gauges show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from leakcb.model.findings import place
from leakcb.model.sizes import format_bytes

Reason = Literal["leak", "growing", "unexplained", "collected", "bounded", "model", "cache"]
REASONS: tuple[Reason, ...] = get_args(Reason)
"""The most serious comes first."""

_WITHOUT_A_HOLDER = {
    "bounded": "warm-up, and other growth that has ended",
    "cache": "free memory that the allocator keeps",
}


@dataclass(frozen=True)
class GrowthRow:
    """`bytes` is negative only in a `cache` row, for memory that was freed again or is not resident."""

    memory: str
    holder: str | None
    bytes: int
    reason: Reason
    ignored: bool = False
    """The policy's `ignore` has kept it from being a finding."""
    unjudged: bool = False
    """It is large and was still rising, but too little is known of it for a finding."""

    @property
    def label(self) -> str:
        if self.holder:
            return self.holder
        if self.bytes < 0:
            return "freed again, or not resident"
        return _WITHOUT_A_HOLDER.get(self.reason, "no single holder")


@dataclass(frozen=True)
class Gain:
    """The `bytes` that a holder has gained in a stage so far, and its `size`."""

    memory: str
    holder: str
    bytes: int
    size: int


def merged(rows: Iterable[GrowthRow]) -> list[GrowthRow]:
    """Rows that differ only in their size become one. Within a memory, the most serious and largest come first."""
    sizes: Counter[GrowthRow] = Counter()
    for row in rows:
        sizes[replace(row, bytes=0)] += row.bytes
    summed = [replace(row, bytes=size) for row, size in sizes.items() if size]
    return sorted(summed, key=lambda row: (row.memory, REASONS.index(row.reason), -row.bytes))


def caveats(rows: Sequence[GrowthRow]) -> list[str]:
    """What must be said beside a verdict, since it has no finding."""
    clauses = []
    if unjudged := [row for row in rows if row.unjudged]:
        clauses.append(f"{_gains(unjudged)} and could not be judged")
    if ignored := [row for row in rows if row.ignored]:
        clauses.append(f"{_gains(ignored)}, which the policy ignores")
    return clauses


def _gains(rows: list[GrowthRow]) -> str:
    largest = max(rows, key=lambda row: row.bytes)
    others = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
    size = format_bytes(sum(row.bytes for row in rows))
    return f"{largest.holder or 'memory without a holder'}{others} grew by {size} {place(largest.memory)}"
