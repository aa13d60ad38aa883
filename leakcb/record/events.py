"""Encodes TensorBoard's event files.

The `Writer` appends them: a `SummaryWriter` keeps a thread and an open file, and blocks a forked child.
"""

from __future__ import annotations

import io
import re
import time
from collections.abc import Iterable

from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from leakcb.record.tensorboard import BoardItem, ChartedTags, CurvePoints

_CHARTS = {
    "Holders (MiB)": r"memory/holders/.+",
    "Host (MiB)": r"memory/(host/(used|live_heap|mapped_files|pinned)|workers/private)$",
    "Devices (MiB)": r"memory/[^/]+/(allocated|reserved|driver)$",
    "Against the limit (MiB)": r"memory/[^/]+/(used|allocated|peak|limit)$",
    "Growth (MiB per step)": r"memory/[^/]+/growth_per_step$",
    "Handles": r"memory/handles/.+",
}


def opening() -> bytes:
    return _records([Event(wall_time=time.time(), file_version="brain.Event:2")])


def encode(items: Iterable[BoardItem]) -> bytes:
    return _records(map(_event, items))


def _event(item: BoardItem) -> Event:
    if isinstance(item, CurvePoints):
        return _scalars(item)
    if isinstance(item, ChartedTags):
        return _layout(item.tags, item.time)
    return _string("memory/findings", "text", item.text.encode(errors="replace"), item.time, item.step)


def _records(events: Iterable[Event]) -> bytes:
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


def _scalars(points: CurvePoints) -> Event:
    event = Event(wall_time=points.time, step=points.step)
    for tag, value in points.values.items():
        event.summary.value.add(tag=tag.encode(errors="replace").decode(), simple_value=value)
    return event


def _string(tag: str, plugin: str, data: bytes, when: float, step: int) -> Event:
    event = Event(wall_time=when, step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(data)
    return event
