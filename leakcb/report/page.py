"""A report or a comparison as one HTML page, with no script and nothing to fetch. The markup is in `templates/`."""

from __future__ import annotations

import time
from pathlib import Path

import jinja2

from leakcb.model import findings
from leakcb.model.sizes import format_bytes
from leakcb.record.lines import Entry
from leakcb.report import charts, drawing, growth_charts, summary, sweeps
from leakcb.report.runs import Attempt, Rank

_MAX_PARTS = 24
# Hues that are this many degrees apart never repeat, and neighbours differ most.
_GOLDEN_ANGLE, _FIRST_HUE = 137.5, 255


def render(template: str, **values: object) -> str:
    # A record may come from anywhere, so everything is escaped unless the template marks it `safe`.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(capital=summary.capital, bytes=format_bytes, commas="{:,}".format, date=_date)
    environment.globals.update(
        charts=charts,
        drawing=drawing,
        findings=findings,
        growth_charts=growth_charts,
        summary=summary,
        sweeps=sweeps,
        tone=_tone,
        memory_parts=_memory_parts,
        action_rows=_action_rows,
    )
    # The blank lines between the template's macros come out before the doctype.
    return environment.get_template(f"{template}.html.jinja").render(values).lstrip()


def _tone(verdict: str, attempts: list[Attempt], unreadable: list[str]) -> str:
    """The CSS class that colours a verdict. One that may have missed a leak does not get the reassuring colour."""
    if any(rank.ran_out for attempt in attempts for rank in attempt.ranks):
        return "leak"
    if verdict != "leak" and (unreadable or any(map(_may_have_missed_a_leak, attempts))):
        return "growing"
    return verdict


def _may_have_missed_a_leak(attempt: Attempt) -> bool:
    was_cut_short = attempt.state in ("killed", "unknown")
    return bool(was_cut_short or attempt.missing or attempt.has_open_growth or not attempt.step)


def _date(seconds: float) -> str:
    # A record may claim any time at all, and `gmtime` refuses some.
    seconds = min(max(seconds, 0), 2**32)
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def _memory_parts(oom: Entry) -> tuple[int, list[Entry]]:
    """The bytes that filled the memory, and its parts, each with its `hue` and its `width` in a bar."""
    recorded = oom["parts"] or []
    parts = [part for part in recorded[:_MAX_PARTS] if part["bytes"] > 0]
    total = sum(part["bytes"] for part in parts)
    if parts and (oom["asked"] or 0) > 0:
        parts.append({"name": "asked for, which did not fit", "kind": "asked", "bytes": oom["asked"]})
    # A request of many times the memory would squeeze the rest out of sight, so it gets half of the bar at most.
    sizes = [min(part["bytes"], total) for part in parts]
    return total, [
        {**part, "hue": (_FIRST_HUE + index * _GOLDEN_ANGLE) % 360, "width": f"{size / sum(sizes):.2%}"}
        for index, (part, size) in enumerate(zip(parts, sizes, strict=True))
    ]


def _action_rows(attempt: Attempt) -> list[Entry]:
    """The first entry of each action and trigger, with `details`, since one may run many times and on every rank."""
    ranks_by_kind: dict[tuple[str, str], list[Rank]] = {}
    for rank in attempt.ranks:
        for kind in rank.actions:
            ranks_by_kind.setdefault(kind, []).append(rank)
    rows = []
    for kind, ranks in ranks_by_kind.items():
        first = min((rank.actions[kind] for rank in ranks), key=lambda entry: entry["step"])
        details = []
        if first["trigger"]:
            details.append(f"on {first['trigger']}")
        if first["times"] > 1:
            details.append(f"{first['times']:,} times")
        if attempt.start["ranks"] > 1:
            details.append(summary.name_ranks(ranks))
        rows.append({**first, "details": ", ".join(details)})
    return sorted(rows, key=lambda row: row["step"])
