"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import time
from collections.abc import Iterable, Sequence
from importlib import resources

from leakcb.model.findings import describe, place
from leakcb.model.sizes import format_bytes
from leakcb.record.lines import Entry
from leakcb.report import summary
from leakcb.report.charts import Chart, charts, leading_rank, sweep_charts
from leakcb.report.drawing import CURVES, draw
from leakcb.report.reading import Attempt, Group, Rank, RunData
from leakcb.report.sweeps import own_groups, sweeps

# Text in an SVG shrinks with it, so a phone gets a drawing of its own.
_SIZES = {"wide": (860, 300), "narrow": (340, 250)}
_DISTANT_VIEW_HEIGHT = 180
_MAX_ROWS, _MAX_PARTS = 12, 24
_PART_COLOURS = {
    "optimizer state": "optimizer",
    **{kind: kind for kind in ("parameters", "gradients", "activations", "temporaries", "cache", "outside", "free")},
    "asked": "asked",
}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class _Html(str):
    """Markup. Every other string is text, and `_tag` escapes it."""


def page(run: RunData) -> str:
    style = resources.files("leakcb.report").joinpath("page.css").read_text(encoding="utf-8")
    headline, attempts = summary.headline(run), summary.shown(run)
    tone = _tone(run.verdict, in_doubt=bool(run.unreadable) or any(map(_is_in_doubt, run.attempts)))
    header = [_tag("p", "leakcb report", kind="brand"), _tag("h1", _capital(headline))]
    header += [_tag("p", note) for note in summary.notes(run)]
    if len(attempts) == 1:
        body = [_tag("header", *header, *_about(attempts[0]), kind=f"card {tone}"), *_across_runs(run)]
        body += _sections(attempts[0], 0, run)
    else:
        body = [_tag("header", *header, kind=f"card {tone}"), *_across_runs(run)]
        for index, attempt in enumerate(attempts):
            title = _tag("h2", _capital(summary.verdict(attempt)))
            tone = _tone(attempt.verdict, in_doubt=_is_in_doubt(attempt))
            opening = _tag("header", title, *_about(attempt), kind=f"card {tone}")
            body.append(_tag("article", opening, *_sections(attempt, index, run)))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_tag('title', f'leakcb: {headline}')}<style>{style}</style></head>\n"
        f"<body>{_tag('main', *body)}</body></html>\n"
    )


def _is_in_doubt(attempt: Attempt) -> bool:
    return (
        attempt.state in ("killed", "oom", "unknown")
        or bool(attempt.missing or attempt.unexplained)
        or not attempt.step
    )


def _tone(verdict: str, *, in_doubt: bool) -> str:
    """The CSS class that colours a verdict. One that may have missed a leak does not get the reassuring colour."""
    return "growing" if in_doubt and verdict != "leak" else verdict


def _about(attempt: Attempt) -> list[_Html]:
    parts = []
    if attempt.groups and (first := attempt.groups[0].worst.finding).status != "resolved" and first.holder:
        parts.append(_tag("p", "Held by ", _tag("code", first.holder), kind="culprit"))
    parts += [_tag("p", f"{fact}.") for fact in summary.facts(attempt)]
    parts += [_tag("pre", text, kind="death") for text in summary.deaths(attempt)]
    # A record may claim any time at all.
    began = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(max(attempt.start["time"], 0), 2**32)))
    ranks = summary.count(attempt.start["ranks"], "rank")
    return [*parts, _tag("p", f"{summary.title(attempt)}, {ranks}, began {began}", kind="faint")]


def _across_runs(run: RunData) -> list[_Html]:
    sections = []
    for index, sweep in enumerate(sweeps(run)):
        attempt = next(each for each in run.attempts if any(rank is sweep.rank for rank in each.ranks))
        parts = [_figure(chart, attempt, f"runs{index}-{number}") for number, chart in enumerate(sweep_charts(sweep))]
        parts += [_finding(number, *each) for number, each in enumerate(sweep.findings[: summary.MAX_FINDINGS], 1)]
        sections.append(_tag("section", _tag("h2", f"Across {summary.count(sweep.runs, 'run')}"), *parts))
    return sections


def _sections(attempt: Attempt, index: int, run: RunData) -> list[_Html]:
    figures = [_figure(chart, attempt, f"{index}-{number}") for number, chart in enumerate(charts(attempt))]
    findings = [_finding(n, group, attempt) for n, group in own_groups(attempt, run)[: summary.MAX_FINDINGS]]
    if len(attempt.groups) > summary.MAX_FINDINGS:
        findings.append(_tag("p", summary.more_findings(attempt), kind="faint"))
    sections = {
        "When memory ran out": _breakdown(attempt),
        "Curves": figures or [_tag("p", "No memory reading was recorded.", kind="faint")],
        "Findings": findings,
        "Actions": _actions(attempt),
        "Largest holders": _holders(leading_rank(attempt), attempt),
    }
    return [_tag("section", _tag("h2", title), *parts) for title, parts in sections.items() if parts]


def _breakdown(attempt: Attempt) -> list[_Html]:
    """One bar for the whole memory, and a list that gives the same in words."""
    rank = summary.first_out_of_memory(attempt)
    entry = rank.last["oom"] if rank else {}
    parts = [part for part in (entry.get("parts") or ())[:_MAX_PARTS] if part["bytes"] > 0]
    if not rank or not parts:
        return []
    asked: Entry = {"name": "asked for, which did not fit", "kind": "asked", "bytes": max(0, entry["asked"] or 0)}
    total, bars, keys = sum(part["bytes"] for part in parts), [], []
    # A request many times the memory would squeeze the rest out of sight.
    whole = total + min(asked["bytes"], total)
    for part in (*parts, *[asked][: bool(asked["bytes"])]):
        colour = _PART_COLOURS.get(part["kind"], "variables")
        bars.append(_Html(f'<i class="{colour}" style="width:{min(part["bytes"], total) / whole:.2%}"></i>'))
        keys.append(_tag("li", _tag("i", kind=colour), _tag("b", format_bytes(part["bytes"])), part["name"]))
    on = f", rank {rank.number}" if attempt.start["ranks"] > 1 else ""
    title = _tag("h3", f"The {format_bytes(total)} {place(entry['memory'] or 'host')}{on}")
    return [_tag("figure", title, _tag("div", *bars, kind="stack"), _tag("ul", *keys), kind="card parts")]


def _figure(chart: Chart, attempt: Attempt, name: str) -> _Html:
    title = {"host": "Host memory", "handles": "Handles"}.get(chart.memory, f"Memory {place(chart.memory)}")
    if attempt.start["ranks"] > 1:
        title += f", rank {chart.rank.number}"
    parts = []
    for far, view in enumerate(chart.views()):
        parts.append(_tag("h3", "Against the limit" if far else title))
        for kind, (width, height) in _SIZES.items():
            drawing = draw(view, width, _DISTANT_VIEW_HEIGHT if far else height, f"{name}-{far}-{kind}")
            parts.append(_tag("div", _Html(drawing), kind=kind))
        keys = [_tag("li", _tag("i", kind=kind), text) for kind, text in _legend(view, attempt)]
        parts.append(_tag("ul", *keys, kind="legend"))
    return _tag("figure", *parts, kind="card")


def _legend(chart: Chart, attempt: Attempt) -> Iterable[tuple[str, str]]:
    """The legend gives the figures too, for a reader who cannot see the drawing."""

    def amount(value: float) -> str:
        return f"{value:,.0f}" if chart.memory == "handles" else format_bytes(value)

    for colour, (label, points) in zip(CURVES, chart.curves.items(), strict=False):
        yield colour, f"{label}, up to {amount(max(value for _, value in points))}"
    if chart.peak:
        yield "peak", f"Peak, {amount(max(value for _, value in chart.peak))}"
    if chart.others:
        some = (
            f" ({len(chart.others)} of {len(attempt.ranks) - 1:,})"
            if len(chart.others) < len(attempt.ranks) - 1
            else ""
        )
        yield "other", f"Other ranks{some}"
    if chart.limit:
        yield "limit", f"Limit, {amount(chart.limit)}"
    if chart.forecast:
        yield "forecast", f"Forecast: runs out near {chart.axis.lower()} {float(f'{chart.forecast[1][0]:.3g}'):,.0f}"
    if chart.epochs:
        some = (
            f" ({len(chart.epochs)} of {chart.epoch_count:,} or more)" if len(chart.epochs) < chart.epoch_count else ""
        )
        yield "epoch", f"Epoch end{some}"
    for status in dict.fromkeys(status for _, _, status in chart.findings):
        yield f"dot {status}", _capital(status)
    if chart.actions:
        yield "action", "Action"
    if chart.death:
        yield "cross", "Out of memory" if chart.rank.state == "oom" else "Killed"


def _finding(number: int, group: Group, attempt: Attempt) -> _Html:
    finding, where = group.worst.finding, group.worst.finding.location
    headline, _, outlook = describe(finding).split("\n")[0].partition(": ")[2].partition("; ")
    rows: list[tuple[str, Sequence[str]]] = [
        ("Held by", [_tag("code", finding.holder)] if finding.holder else []),
        ("What", [finding.contents]),
        ("Outlook", [outlook]),
        ("On", [summary.name_ranks(group.ranks)] if attempt.start["ranks"] > 1 else []),
    ]
    if where:
        source = [_tag("code", f"{where.file}:{where.line}"), _tag("div", _tag("code", where.source), kind="source")]
        rows.append(("Hint" if where.hint else "At", source))
    rows += [("Why", [finding.explanation]), ("Fix", [finding.fix]), ("Seen", [summary.history(group)])]
    pairs = [part for label, row in rows if any(row) for part in (_tag("dt", label), _tag("dd", *row))]
    title = _tag("h3", _tag("span", str(number), kind="badge"), _tag("span", _capital(headline)))
    return _tag("div", title, _tag("dl", *pairs), kind=f"card finding {finding.status}")


def _actions(attempt: Attempt) -> list[_Html]:
    """The first of each kind, since an action may run on every rank and many times."""
    kinds: dict[tuple[str, str], list[Rank]] = {}
    for rank in attempt.ranks:
        for kind in rank.actions:
            kinds.setdefault(kind, []).append(rank)
    rows = []
    for (action, trigger), ranks in kinds.items():
        first, times = min((rank.actions[action, trigger] for rank in ranks), key=lambda pair: pair[0]["step"])
        details = [
            f"on {trigger}" if trigger else "",
            f"{times:,} times" if times > 1 else "",
            summary.name_ranks(ranks) if attempt.start["ranks"] > 1 else "",
        ]
        what = _tag("td", _tag("code", action), " ", _tag("span", ", ".join(filter(None, details)), kind="faint"))
        cells = _tag("td", f"{first['step']:,}", kind="number"), what, _tag("td", first["result"], kind="result")
        rows.append((first["step"], _tag("tr", *cells)))
    rows.sort(key=lambda row: row[0])
    return _table(("Step", "Action", "Result"), [row for _, row in rows])


def _holders(rank: Rank, attempt: Attempt) -> list[_Html]:
    entry = rank.last.get("holders")
    if not entry or not entry["holders"]:
        return []
    holders = sorted(entry["holders"], key=lambda each: -each["bytes"])
    rows = []
    for each in holders:
        share = max(0, each["bytes"]) / max(1, holders[0]["bytes"])
        bar = _Html(f'<div class="bar" style="width:{share:.1%}"></div>')
        kind = f" ({each['kind']})" if each["kind"] != "tensors" else ""
        cells = (
            _tag("td", format_bytes(each["bytes"]), kind="number"),
            _tag("td", _tag("code", each["holder"]), bar),
            _tag("td", f"{summary.count(each['tensors'], 'tensor')} on {each['device']}{kind}", kind="faint"),
        )
        rows.append(_tag("tr", *cells))
    on = f" on rank {rank.number}" if attempt.start["ranks"] > 1 else ""
    note = f"Tensors that Python could reach{on} at step {entry['step']:,}; autograd graphs may keep more."
    return [*_table(("Size", "Holder", "What"), rows), _tag("p", note, kind="faint")]


def _table(titles: Sequence[str], rows: list[_Html]) -> list[_Html]:
    if not rows:
        return []
    table = _tag("table", _tag("tr", *(_tag("th", title) for title in titles)), *rows[:_MAX_ROWS])
    more = [_tag("p", f"and {len(rows) - _MAX_ROWS:,} more", kind="faint")] if len(rows) > _MAX_ROWS else []
    return [_tag("div", table, *more, kind="card")]


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _tag(name: str, *children: str, kind: str = "") -> _Html:
    inner = "".join(child if isinstance(child, _Html) else html.escape(child) for child in children)
    attribute = f' class="{html.escape(kind)}"' if kind else ""
    return _Html(f"<{name}{attribute}>{inner}</{name}>")
