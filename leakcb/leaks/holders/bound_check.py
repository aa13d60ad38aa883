"""Reads each growing holder's limits at every inspection, and has those traced that cannot be read from outside."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, field, replace

from leakcb.code.bounds import Bounds, BoundStatus
from leakcb.code.effort import UnreadCodeError
from leakcb.code.holder_usage import HolderUsage
from leakcb.code.limits import Form
from leakcb.code.sighting import read_limit
from leakcb.code.values import shape_of
from leakcb.heap.objects import is_a
from leakcb.heap.tree import Path
from leakcb.leaks.holders.path_history import GrowingPath
from leakcb.leaks.inspection import Inspection, LengthWatch

_MOST_HOLDERS = 256
# So many entries must have stayed, since a few may do so by chance.
_LEAST_STRANDED = 12


@dataclass
class _Followed:
    """What is kept of one holder between inspections."""

    bounds: Bounds = field(default_factory=Bounds)
    first_shape: tuple[int, ...] = ()
    first_length: int | None = None
    mark: tuple[int, int, int] | None = None
    """A step, a position among a dict's keys, and the id of the key that was there."""

    def steps_stranded(self, table: dict[object, object], step: int) -> int:
        """For how long its older entries have all stayed. A key keeps its position until one before it is removed."""
        length = dict.__len__(table)
        self.first_length = min(length, self.first_length or length)
        if self.mark and _id_at(table, self.mark[1]) == self.mark[2]:
            return step - self.mark[0]
        position = (self.first_length + length) // 2
        is_deep = position >= self.first_length + _LEAST_STRANDED
        self.mark = (step, position, _id_at(table, position)) if is_deep else None
        return 0

    def length(self, lead: GrowingPath) -> float | None:
        """Its items; for a tensor or an array, its extent in the dimension that grows. None if it has neither."""
        if lead.by_items:
            return lead.node.items / lead.node.count
        shape = shape_of(lead.node.example)
        if not shape:
            return None
        self.first_shape = self.first_shape or shape
        changed = (now for now, first in zip(shape, self.first_shape, strict=False) if now != first)
        return next(changed, 0)


class BoundCheck:
    """It keeps numbers and code, and no object of the user's."""

    def __init__(self) -> None:
        self._followed: dict[Path, _Followed] = {}

    def check(
        self, inspection: Inspection, lead: GrowingPath, usage: HolderUsage
    ) -> tuple[BoundStatus, LengthWatch | None]:
        """What the limits will do, and the watch that would read those whose values exist only inside a call."""
        if not usage.unread:
            with contextlib.suppress(UnreadCodeError):
                return self._read(inspection, lead, usage)
        return BoundStatus(doubtful=True), None

    def _read(
        self, inspection: Inspection, lead: GrowingPath, usage: HolderUsage
    ) -> tuple[BoundStatus, LengthWatch | None]:
        if len(self._followed) > _MOST_HOLDERS:
            self._followed.clear()
        followed = self._followed.setdefault(lead.path, _Followed())
        length, step, rise = followed.length(lead), inspection.at.step, lead.rise
        size = length or lead.series.points[-1].size
        code = inspection.program.code_for(lead.nodes)
        unread = []
        for limit in usage.all_limits:
            reading = read_limit(limit, code.values, code.scope(limit.routine), step, size)
            if limit.form is Form.LENGTH and length is not None:
                reading = reading._replace(left=length)
            if inspection.final and not reading.is_complete:
                continue  # Its function has returned, so the earlier readings stand.
            followed.bounds.note(limit, reading)
            if not reading.is_complete:
                unread.append(limit)
        status = followed.bounds.bound_status(
            usage,
            inspection.lines.seen(lead.path),
            rise.first.at.step,
            step,
            (length or 0) * rise.rate / rise.last.size,
            watching=inspection.lines.will_read(lead.path, unread),
            known=bool(lead.known),
        )
        if status.failed and is_a(lead.node.example, dict):
            status = replace(status, strands=followed.steps_stranded(lead.node.example, step) >= rise.steps / 3)
        if not unread:
            return status, None
        # A holder that each step replaces is no longer the same object when the watch runs.
        return status, LengthWatch(lead.path, None if rise.replaced else lead.node.example, unread)


def _id_at(table: dict[object, object], position: int) -> int:
    """The iterator is made inside the call that uses it, so no other thread can change the dict in between."""
    keys = itertools.chain.from_iterable(map(dict.keys, [table]))
    return id(next(itertools.islice(keys, position, None), None))
