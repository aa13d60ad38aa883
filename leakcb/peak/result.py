"""`Peak`: what `peak(fn)` returns."""

from __future__ import annotations

import html
from dataclasses import dataclass

from leakcb.model.findings import Location, place
from leakcb.model.sizes import format_bytes
from leakcb.model.tables import Table

_SHOWN_ROWS = 20


@dataclass(frozen=True)
class PeakRow:
    """`kind` is `parameters`, `gradients`, `optimizer state`, `activations`, `temporaries`, `graph` or `tensors`."""

    holder: str
    kind: str
    bytes: int


@dataclass(frozen=True, repr=False)
class Peak:
    """Prints as a table. The rows sum to `total_bytes`, and `notes` says what could not be seen."""

    device: str
    total_bytes: int
    location: Location | None
    rows: tuple[PeakRow, ...]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "\n".join([self._title(), *self._table().lines()])

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self._title())}</p>{self._table().html()}"

    def _title(self) -> str:
        title = f"peak of {format_bytes(self.total_bytes)} {place(self.device)}"
        if self.location is None:
            return title
        return f"{title}, {'at or after' if self.location.hint else 'at'} {self.location}"

    def _table(self) -> Table:
        shown = list(self.rows[:_SHOWN_ROWS])
        if rest := self.rows[_SHOWN_ROWS:]:
            shown.append(PeakRow(f"({len(rest)} more holders)", "", sum(row.bytes for row in rest)))
        total = max(1, self.total_bytes)
        body = [(row.holder, row.kind, format_bytes(row.bytes), f"{row.bytes / total:.0%}") for row in shown]
        return Table(("holder", "kind", "size", "share"), body, self.notes)
