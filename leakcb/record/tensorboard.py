"""TensorBoard's tags and event files.

Events are encoded here and appended by the `Writer`: a `SummaryWriter` keeps a thread and an open file, and blocks
a forked child.
"""

from __future__ import annotations

import functools
import io
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from leakcb.model.gauges import Readings
from leakcb.model.sizes import MIB

# A holder's curve begins up to this many inspections before its finding.
_REMEMBERED_SIZES = 64
_CHARTS = {
    "Holders (MiB)": r"memory/holders/.+",
    "Host (MiB)": r"memory/(host/(used|live_heap|mapped_files|pinned)|workers/private)$",
    "Devices (MiB)": r"memory/[^/]+/(allocated|reserved|driver)$",
    "Against the limit (MiB)": r"memory/[^/]+/(used|allocated|peak|limit)$",
    "Growth (MiB per step)": r"memory/[^/]+/growth_per_step$",
    "Handles": r"memory/handles/.+",
}


def scalars(readings: Readings) -> dict[str, float]:
    """The gauges that get a curve, by tag and in MiB. Some loggers refuse a colon, so `cuda:0` is `cuda_0`."""
    return {
        f"memory/{str(gauge).replace(':', '_')}": value if gauge.quantity.count else value / MIB
        for gauge, value in readings.items()
        if gauge.drawn
    }


class Board:
    """Gathers events as functions that make them, so that they are encoded on the writer's thread."""

    def __init__(self) -> None:
        self.events: list[Callable[[], Event]] = []
        self._tags: set[str] = set()
        self._sizes: deque[tuple[int, dict[str, float]]] = deque(maxlen=_REMEMBERED_SIZES)

    def draw(self, values: Mapping[str, float], step: int) -> None:
        self.events.append(functools.partial(_scalars, values, time.time(), step))
        if not self._tags.issuperset(values):
            self._tags.update(values)
            self.events.append(functools.partial(_layout, frozenset(self._tags), time.time()))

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
        data = f"{fence}\n{text}\n{fence}".encode(errors="replace")
        self.events.append(functools.partial(_string, "memory/findings", "text", data, time.time(), step))


def opening() -> bytes:
    return encode([Event(wall_time=time.time(), file_version="brain.Event:2")])


def encode(events: Iterable[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def _layout(tags: Iterable[str], when: float) -> Event:
    """The Custom Scalars tab, with the charts that have a curve. TensorBoard shows the latest layout."""
    charts = [
        layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[pattern]))
        for title, pattern in _CHARTS.items()
        if any(re.match(pattern, tag) for tag in tags)
    ]
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="Memory", chart=charts)])
    return _string("custom_scalars__config__", "custom_scalars", layout.SerializeToString(), when, 0)


def _scalars(values: Mapping[str, float], when: float, step: int) -> Event:
    event = Event(wall_time=when, step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=tag.encode(errors="replace").decode(), simple_value=value)
    return event


def _string(tag: str, plugin: str, data: bytes, when: float, step: int) -> Event:
    event = Event(wall_time=when, step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(data)
    return event
