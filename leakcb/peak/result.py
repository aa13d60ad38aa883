"""`Peak`: what `peak(fn)` returns."""

from __future__ import annotations

import html
from dataclasses import dataclass

from leakcb.model.findings import Location, place
from leakcb.model.sizes import format_bytes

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
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(f"{cell:{'<<>>'[i]}{widths[i]}}" for i, cell in enumerate(row)) for row in table)
        return "\n".join([self._title(), *lines, *self.notes])

    def _repr_html_(self) -> str:
        head, *body = ([html.escape(cell) for cell in row] for row in self._table())
        rows = [f"<tr><th>{'</th><th>'.join(head)}</th></tr>"]
        rows += [f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body]
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<p>{html.escape(self._title())}</p><table>{''.join(rows)}</table>{notes}"

    def _title(self) -> str:
        at = f", {'at or after' if self.location.hint else 'at'} {self.location}" if self.location else ""
        return f"peak of {format_bytes(self.total_bytes)} {place(self.device)}{at}"

    def _table(self) -> list[tuple[str, ...]]:
        shown, rest = list(self.rows[:_SHOWN_ROWS]), self.rows[_SHOWN_ROWS:]
        if rest:
            shown.append(PeakRow(f"({len(rest)} more holders)", "", sum(row.bytes for row in rest)))
        total = max(1, self.total_bytes)
        cells = [(row.holder, row.kind, format_bytes(row.bytes), f"{row.bytes / total:.0%}") for row in shown]
        return [("holder", "kind", "size", "share"), *cells]
