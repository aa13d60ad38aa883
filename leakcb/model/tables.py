"""Prints the tables of `census()`, `leakcb census` and `peak()`, as text and for a notebook."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leakcb.model.sizes import format_bytes

_SHOWN_HOLDERS = 25


@dataclass(frozen=True)
class Table:
    """The last `numbers` columns are aligned to the right."""

    head: Sequence[str]
    body: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    numbers: int = 2

    def lines(self) -> list[str]:
        rows = [self.head, *self.body]
        columns = []
        for index, column in enumerate(zip(*rows, strict=True)):
            width = max(map(len, column))
            pad = str.ljust if index < len(self.head) - self.numbers else str.rjust
            columns.append([pad(cell, width) for cell in column])
        return [*("  ".join(cells).rstrip() for cells in zip(*columns, strict=True)), *self.notes]

    def html(self) -> str:
        rows = [_tags("th", self.head), *(_tags("td", row) for row in self.body)]
        return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>{_tags('p', self.notes)}"


def holders_table(holders: Sequence[Mapping[str, Any]], notes: Sequence[str]) -> Table:
    """Lists the first holders, and then sums the others, and all of them, by device."""

    def cells(holder: str, device: str, kind: str, group: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
        tensors = sum(each["tensors"] for each in group)
        return holder, device, kind, f"{tensors:,}", format_bytes(sum(each["bytes"] for each in group))

    body = [cells(each["holder"], each["device"], each["kind"], [each]) for each in holders[:_SHOWN_HOLDERS]]
    rest = holders[_SHOWN_HOLDERS:]
    for label, group in ((f"({len(rest)} more holders)", rest), ("total", holders)):
        for device in dict.fromkeys(each["device"] for each in group):
            body.append(cells(label, device, "", [each for each in group if each["device"] == device]))
    return Table(("holder", "device", "kind", "tensors", "size"), body or [cells("total", "", "", [])], notes)


def _tags(name: str, texts: Sequence[str]) -> str:
    return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)
