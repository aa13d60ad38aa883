"""Draws a chart as inline SVG with matplotlib. No text from a record goes in, and the page's CSS gives the colours."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from leakcb.model.sizes import GIB, MIB
from leakcb.report.charts import Chart, ChartPoint

CURVES = ("first", "second", "third", "fourth", "fifth", "sixth")
# matplotlib takes only real colours, so each CSS variable has a stand-in that is swapped afterwards.
_NAMES = (*CURVES, "other", "text", "faint", "rule", "card", "death", "leak", "growing", "resolved")
_COLOURS = {name: f"#0101{index:02x}" for index, name in enumerate(_NAMES)}
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 12,
    "axes.edgecolor": _COLOURS["faint"],
    "axes.labelcolor": _COLOURS["faint"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "grid.color": _COLOURS["rule"],
    "xtick.color": _COLOURS["faint"],
    "ytick.color": _COLOURS["faint"],
    "ytick.left": False,
}
# The margins around the axes and the width of a finding's badge are in CSS pixels.
_LEFT = 72
_RIGHT = 20
_BOTTOM = 42
_TOP = 28
_BADGE_WIDTH = 22
# An SVG from matplotlib has one unit for each point.
_PIXELS_PER_INCH = 72
_ROUND_TICKS = [1, 2, 2.5, 5, 10]


def draw(chart: Chart, width: int, height: int, name: str) -> str:
    """Sizes are in CSS pixels. `name` keeps this drawing's ids apart from those of the others on the page."""
    with matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": name}]):
        figure = Figure(figsize=(width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH))
        axes_width = width - _LEFT - _RIGHT
        axes_height = height - _BOTTOM - _TOP
        axes = figure.add_axes((_LEFT / width, _BOTTOM / height, axes_width / width, axes_height / height))
        _horizontal_axis(axes, chart, axes_width)
        unit = _vertical_axis(axes, chart)
        _lines(axes, chart, unit)
        _marks(axes, chart)
        _badges(axes, chart, axes_width)
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True)
    return _inline(text.getvalue(), width, height)


def _horizontal_axis(axes: Axes, chart: Chart, width: int) -> None:
    steps = [step for step, _ in chart.points]
    steps += [*(step for step, _, _ in chart.findings), *chart.epochs, *chart.actions]
    first = min(steps)
    last = max(steps)
    span = max(last - first, 1, abs(last) * 1e-6)
    axes.set_xlim(first - 0.01 * span, first + 1.02 * span)
    axes.xaxis.set_major_locator(MaxNLocator(max(4, width // 80), integer=True, steps=_ROUND_TICKS))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: _step_label(step, span)))
    axes.set_xlabel(chart.axis.capitalize())


def _vertical_axis(axes: Axes, chart: Chart) -> int:
    """Return the axis's unit, by which each value must be divided."""
    values = [value for _, value in chart.points]
    low = min(values)
    high = max(*values, chart.limit or 0, 1)
    bottom = min(0.0, low - 0.03 * (high - low))
    # From zero, a slow leak in a large process would be a flat line; zoomed in, healthy noise would look alarming.
    if chart.findings and not chart.limit and low > high / 2:
        bottom = low - 0.2 * max(high - low, high / 20)
    top = high + 0.08 * (high - bottom)
    if chart.memory == "handles":
        unit, suffix = 1, ""
    elif top >= 4 * GIB:
        unit, suffix = GIB, " GiB"
    else:
        unit, suffix = MIB, " MiB"
    axes.set_ylim(bottom / unit, top / unit)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=unit == 1, steps=_ROUND_TICKS))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{suffix}" if value else "0"))
    axes.grid(axis="y")
    return unit


def _lines(axes: Axes, chart: Chart, unit: int) -> None:
    def plot(points: Iterable[ChartPoint], colour: str, **style: Any) -> None:
        steps, values = zip(*points, strict=True)
        axes.plot(steps, [value / unit for value in values], color=_COLOURS[colour], **style)

    for points in chart.others:
        plot(points, "other", linewidth=1)
    if chart.draws_peak:
        plot(chart.peak, "fifth", linewidth=1.2, linestyle=(0, (5, 2)), marker="_" if len(chart.peak) == 1 else "")
    # The main curve is the widest, so that it still shows where another lies on it.
    for colour, points in zip(CURVES, chart.curves.values(), strict=False):
        plot(points, colour, linewidth=3 if colour == "first" else 1.5, marker="o" if len(points) == 1 else "")
    if chart.limit:
        axes.axhline(chart.limit / unit, color=_COLOURS["text"], linewidth=1.4)
    if chart.forecast:
        plot(chart.forecast, "fourth", linewidth=1.6, linestyle=(0, (3, 2.5)), marker="o", markevery=[1])
    if chart.death:
        plot([chart.main[-1], chart.death], "death", linewidth=1.4, linestyle=(0, (1, 2)))
        plot([chart.death], "death", marker="x", markersize=10, markeredgewidth=2.5, clip_on=False, zorder=5)


def _marks(axes: Axes, chart: Chart) -> None:
    """Mark the ends of epochs and the actions."""
    across = axes.get_xaxis_transform()
    if chart.epochs:
        axes.vlines(chart.epochs, 0, 1, transform=across, color=_COLOURS["faint"], linewidth=1, linestyle=(0, (1, 3)))
    if chart.actions:
        heights = [0.03] * len(chart.actions)
        axes.plot(chart.actions, heights, "^", transform=across, color=_COLOURS["sixth"], markersize=8, zorder=4)


def _badges(axes: Axes, chart: Chart, width: int) -> None:
    """Mark each change of a finding's status with a line, and with the finding's number above it."""
    left, right = axes.get_xlim()
    places = [(step - left) / (right - left) * width for step, _, _ in chart.findings]
    # Badges that would overlap move right, and then back from the right edge.
    for index in range(1, len(places)):
        places[index] = max(places[index], places[index - 1] + _BADGE_WIDTH)
    for index, (step, number, status) in enumerate(chart.findings):
        place = min(places[index], width - _BADGE_WIDTH * (len(places) - 1 - index))
        colour = _COLOURS[status]
        axes.axvline(step, color=colour, linewidth=1, zorder=1.8)
        axes.annotate(
            str(number),
            (place / width, 1),
            xytext=(0, 10),
            xycoords="axes fraction",
            textcoords="offset points",
            ha="center",
            va="center_baseline",
            color=_COLOURS["card"],
            fontweight="bold",
            bbox={"boxstyle": "circle,pad=0.25", "facecolor": colour, "linewidth": 0},
        )


def _step_label(step: float, span: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if span >= 2 * unit:
            return f"{step / unit:,.9g}{suffix}" if step else "0"
    return f"{round(step):,}"


def _inline(svg: str, width: int, height: int) -> str:
    """Drop what only a file of its own needs, and the digits that no screen shows."""
    body = svg[svg.index('<g id="figure_1">') :]
    body = re.sub(r'<g id="[^"]+"', "<g", body)
    # The page's CSS gives the font.
    body = re.sub(r"font-family:[^;\"]*;? ?|font: ([^;\"]*?\dpx)[^;\"]*;? ?", "", body)
    # A coordinate keeps one decimal. A label, which follows a ">", keeps all of them.
    body = re.sub(r"(?<![>\d.,])(\d+\.\d)\d+", r"\1", body)
    for name, colour in _COLOURS.items():
        body = body.replace(colour, f"var(--{name})")
    body = re.sub(r"\s+", " ", body).replace("> <", "><").replace(" L ", " ")
    return f'<svg viewBox="0 0 {width} {height}" aria-hidden="true">{body}'
