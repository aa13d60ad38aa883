"""TensorBoard's tags and event files.

Events are encoded here and appended by the `Writer`: a `SummaryWriter` keeps a thread and an open file, and blocks
a forked child.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterable

from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from leakcb.model.gauges import Readings
from leakcb.model.sizes import MIB

_CHARTS = {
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


def opening(time: float) -> bytes:
    """The events that a file begins with: its version, and the layout of the Custom Scalars tab."""
    charts = [
        layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[pattern]))
        for title, pattern in _CHARTS.items()
    ]
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="Memory", chart=charts)])
    config = _string("custom_scalars__config__", "custom_scalars", layout.SerializeToString(), time, 0)
    return encode([Event(wall_time=time, file_version="brain.Event:2"), config])


def scalar_event(readings: Readings, time: float, step: int) -> Event:
    event = Event(wall_time=time, step=step)
    for tag, value in scalars(readings).items():
        event.summary.value.add(tag=tag, simple_value=value)
    return event


def text_event(text: str, time: float, step: int) -> Event:
    # TensorBoard renders Markdown; a fence longer than any in the text keeps names and source as they are.
    longest = max(re.findall("``+", text), default="``")
    fence = longest + "`"
    return _string("memory/findings", "text", f"{fence}\n{text}\n{fence}".encode(errors="replace"), time, step)


def encode(events: Iterable[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def _string(tag: str, plugin: str, data: bytes, time: float, step: int) -> Event:
    event = Event(wall_time=time, step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(data)
    return event
