"""What TensorBoard is to show, as plain data. `events.py` encodes it."""

from __future__ import annotations

import re
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from leakcb.model.gauges import Readings
from leakcb.model.sizes import MIB

# A holder's curve begins up to this many inspections before its finding.
_REMEMBERED_SIZES = 64


class CurvePoints(NamedTuple):
    """The values by tag."""

    values: Mapping[str, float]
    time: float
    step: int


class ChartedTags(NamedTuple):
    """All the tags that have a curve so far."""

    tags: frozenset[str]
    time: float


class MarkdownText(NamedTuple):
    """A message for the Text tab."""

    text: str
    time: float
    step: int


BoardItem = CurvePoints | ChartedTags | MarkdownText


def scalars(readings: Readings) -> dict[str, float]:
    """The gauges that get a curve, by tag and in MiB. Some loggers refuse a colon, so `cuda:0` is `cuda_0`."""
    return {
        f"memory/{str(gauge).replace(':', '_')}": value if gauge.quantity.count else value / MIB
        for gauge, value in readings.items()
        if gauge.drawn
    }


class Board:
    """Gathers what is to be shown, which is then encoded on the writer's thread."""

    def __init__(self) -> None:
        self.events: list[BoardItem] = []
        self._tags: set[str] = set()
        self._sizes: deque[tuple[int, dict[str, float]]] = deque(maxlen=_REMEMBERED_SIZES)

    def draw(self, values: Mapping[str, float], step: int) -> None:
        self.events.append(CurvePoints(values, time.time(), step))
        if not self._tags.issuperset(values):
            self._tags.update(values)
            self.events.append(ChartedTags(frozenset(self._tags), time.time()))

    def note_sizes(self, sizes: dict[str, float], step: int) -> None:
        """`sizes` has the bytes by holder."""
        self._sizes.append((step, sizes))

    def draw_holder(self, holder: str) -> None:
        """Draw its sizes that have been noted and not yet drawn."""
        for step, sizes in self._sizes:
            if holder in sizes:
                self.draw({f"memory/holders/{holder}": sizes.pop(holder) / MIB}, step)

    def text(self, text: str, step: int) -> None:
        # TensorBoard renders Markdown; a fence longer than any in the text keeps names and source as they are.
        fence = max(re.findall("``+", text), default="``") + "`"
        self.events.append(MarkdownText(f"{fence}\n{text}\n{fence}", time.time(), step))
