"""Reads each growing holder's limits at every inspection, and has those traced that cannot be read from outside."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

from leakcb.code.bounds import Bounds, BoundStatus
from leakcb.code.effort import TooMuchCodeError
from leakcb.code.holder_usage import HolderUsage
from leakcb.code.limits import Form
from leakcb.code.sighting import read_limit
from leakcb.code.values import shape_of
from leakcb.heap.tree import Path
from leakcb.leaks.holders.path_history import GrowingPath
from leakcb.leaks.inspection import Inspection

_MOST_HOLDERS = 256


@dataclass
class _Followed:
    """What is kept of one holder between inspections."""

    bounds: Bounds = field(default_factory=Bounds)
    shape: tuple[int, ...] = ()
    """Where it is a tensor or an array, its first shape."""

    def length(self, holder: Any) -> float | None:
        """Along the dimension in which it grows."""
        shape = shape_of(holder)
        self.shape = self.shape or shape
        changed = [now for now, before in zip(shape, self.shape, strict=False) if now != before]
        return changed[0] if changed else 0 if shape else None


class BoundCheck:
    """It keeps numbers and code, and no object of the user's."""

    def __init__(self) -> None:
        self._followed: dict[Path, _Followed] = {}

    def bound_status(self, inspection: Inspection, lead: GrowingPath, usage: HolderUsage) -> BoundStatus:
        if not usage.unread:
            with contextlib.suppress(TooMuchCodeError):
                return self._read(inspection, lead, usage)
        return BoundStatus(doubtful=True)

    def _read(self, inspection: Inspection, lead: GrowingPath, usage: HolderUsage) -> BoundStatus:
        if len(self._followed) > _MOST_HOLDERS:
            self._followed.clear()
        followed, node, rise = self._followed.setdefault(lead.path, _Followed()), lead.node, lead.rise
        length = node.items / node.count if lead.by_items else followed.length(node.example)
        step, lines, unread = inspection.at.step, inspection.lines, []
        if usage.all_limits:
            inspection.code.focus_on(lead.nodes)
        for limit in usage.all_limits:
            size = length or lead.series.points[-1].size
            reading = read_limit(limit, inspection.code.values, inspection.code.scope(limit.routine), step, size)
            if limit.form is Form.LENGTH and length is not None:
                reading = reading._replace(left=length)
            followed.bounds.note(limit, reading)
            if reading.left is None or reading.right is None:
                unread.append(limit)
        if unread:
            lines.request_length(lead.path, None if rise.replaced else node.example, inspection.walk.reader, unread)
        rate, watching = (length or 0) * rise.rate / rise.last.size, lines.will_read(lead.path, unread)
        seen, since = lines.seen(lead.path), rise.first.at.step
        return followed.bounds.bound_status(usage, seen, since, step, rate, watching=watching, known=bool(lead.known))
