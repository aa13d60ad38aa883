"""The verdict in words. The terminal and the page share these sentences."""

from __future__ import annotations

import re
import signal
import textwrap
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from leakcb.model.account import GrowthRow, caveats
from leakcb.model.findings import Location, count, describe_unexplained, format_duration, message, place, row
from leakcb.model.sizes import MIB, format_bytes
from leakcb.model.tables import Table
from leakcb.record.entries import printable
from leakcb.record.lines import Entry
from leakcb.report.runs import STATES, VERDICTS, Attempt, Group, Rank, RunData, numbers
from leakcb.report.sweeps import SweepRecord, own_groups, sweeps

# These keep the summary to about a screen; the JSON form has everything.
MAX_ATTEMPTS = 5
MAX_FINDINGS = 10
_MAX_SPANS = 6
MAX_UNREADABLE = 3
_MAX_MISSING = 3
_MAX_ROWS = 20
_MAX_MEMORIES = 10
_ENDINGS = {
    "finished": "finished at {step}",
    "aborted": "aborted by the policy at {step}",
    "oom": "out of memory at {step}",
    "error": "ended by an error at {step}",
    "killed": "killed at or after {step}",
    "running": "still running at {step}, last heard from {age} ago",
    "unknown": "killed or stalled on {host} after {step}, last heard from {age} ago",
}
_CAVEATS = {
    "running": " so far",
    "unknown": " so far",
    "oom": ", but the run ran out of memory",
    "error": ", but an error ended the run",
    "killed": ", but the run was killed",
}


def summary(run: RunData) -> str:
    """The whole report as text. Its length is bounded, however many ranks and attempts there are."""
    blocks = ["\n  ".join([f"leakcb: {headline(run)}", *notes(run)])]
    for sweep in sweeps(run):
        blocks.append(_levels(sweep))
        blocks += [_indented(_finding(group, attempt)) for group, attempt in sweep.findings[:MAX_FINDINGS]]
    for attempt in shown(run):
        heading = title(attempt)
        if len(run.attempts) > 1:
            heading += f": {verdict(attempt)}"
        blocks.append("\n  ".join([heading, *facts(attempt)]))
        parts = [death.text for death in deaths(attempt)]
        parts += [_finding(group, attempt) for _, group in own_groups(attempt, run)[:MAX_FINDINGS]]
        if len(attempt.groups) > MAX_FINDINGS:
            parts.append(more_findings(attempt))
        if attempt.levels:
            parts.append("\n".join(levels_table(attempt).lines()))
        blocks += map(_indented, [*parts, *_accounts(attempt.growth)])
    return "\n\n".join(blocks)


def headline(run: RunData) -> str:
    """The verdict on all the attempts together."""
    if len(run.attempts) == 1:
        text = verdict(run.attempts[0])
    elif leaking := _leaking(run.attempts):
        text = f"a leak in {leaking:,} of {len(run.attempts):,} runs"
    else:
        text = f"no leak in {len(run.attempts):,} runs"
        if empty := sum(not attempt.step for attempt in run.attempts):
            text += f", of which {empty:,} recorded no step"
        if dead := sum(attempt.state in ("killed", "oom") for attempt in run.attempts):
            text += f", though {dead:,} died"
        if any(sweep.findings for sweep in sweeps(run)):
            text += ", but memory grows from run to run"
        text += _unmeasured(run.attempts)
    if run.unreadable:
        text += f", but {count(len(run.unreadable), 'record')} could not be read"
    return text


def verdict(attempt: Attempt) -> str:
    statuses = Counter(group.finding.status for group in attempt.groups)
    leaks = statuses.pop("leak", 0)
    if attempt.verdict == "leak" and not leaks:
        return "a leak: growing memory ended the run" + _unmeasured([attempt])
    text = count(leaks, "leak") if leaks else _without_a_leak(attempt)
    noun = "other finding" if leaks else "finding"
    for status, number in statuses.items():
        text += f"; {count(number, noun)} {status}"
    return text + _unmeasured([attempt])


def _without_a_leak(attempt: Attempt) -> str:
    """The verdict on an attempt that has no leak, worded so that it claims no more than the record shows."""
    if not attempt.step and not attempt.groups and attempt.state not in ("oom", "killed"):
        text = "no verdict yet" if attempt.state == "running" else "no verdict"
        return f"{text}, as no step was recorded"
    if any(status == "leak" for group in attempt.groups for _, status in group.worst.changes):
        text = "no standing leak"
    elif attempt.has_open_growth or attempt.state == "killed":
        # Growth is accounted for only at a stage's end, which a killed run does not reach.
        text = "no leak found"
    else:
        text = "no leak"
    return text + _CAVEATS.get(attempt.state, "")


def shown(run: RunData) -> list[Attempt]:
    """The worst first, and among equals the newest."""
    return sorted(run.attempts, key=lambda each: (VERDICTS.index(each.verdict), -each.start["time"]))[:MAX_ATTEMPTS]


def notes(run: RunData) -> list[str]:
    """What the verdict covers, and what it does not."""
    lines = []
    if len(run.attempts) > 1:
        lines.append(f"The verdict covers every run under {printable(run.path)}; --latest takes only the newest.")
    if len(run.attempts) > MAX_ATTEMPTS:
        lines.append(f"The {MAX_ATTEMPTS} worst and newest are shown; --json lists all.")
    if run.left_out:
        lines.append(f"Left out: {count(len(run.left_out), 'earlier run')}, {_leaking(run.left_out):,} with a leak.")
    lines += [f"Not read: {reason}" for reason in run.unreadable[:MAX_UNREADABLE]]
    return lines


def title(attempt: Attempt) -> str:
    start = attempt.start
    again = f", attempt {start['attempt']}" if start["attempt"] > 1 else ""
    return f"{printable(attempt.log_dir)}{again} (run {start['run']})"


def facts(attempt: Attempt) -> list[str]:
    """Sentences that say how far the attempt came and how it ended."""
    lines = []
    for state in STATES:
        if ranks := [rank for rank in attempt.ranks if rank.state == state]:
            lines.append(_rank_prefix(ranks, attempt) + _ending(state, ranks))
    expected = attempt.start["ranks"]
    present = len(numbers(attempt.ranks))
    if present < expected:
        lines.append(f"this covers only {present:,} of {expected:,} ranks; the others' records were not read")
    return list(map(capital, lines))


def _ending(state: str, ranks: list[Rank]) -> str:
    """How far the ranks came that are in this state."""
    last = max(ranks, key=lambda rank: rank.time)
    step = max(rank.step for rank in ranks)
    age = format_duration(time.time() - last.time)
    if state == "killed" and not step:
        return "killed before any step was recorded"
    if state == "running" and not step:
        return f"still running with no step recorded yet, last heard from {age} ago"
    text = _ENDINGS[state].format(step=f"{last.step_name} {step:,}", age=age, host=last.start["host"])
    if state not in ("running", "unknown"):
        text += f", {format_duration(last.time - last.start['time'])} into the run"
    return text


def levels_table(attempt: Attempt) -> Table:
    rows = []
    for memory, levels in list(attempt.levels.items())[:_MAX_MEMORIES]:
        rows.append([memory, *("-" if size is None else format_bytes(size) for size in levels.as_json().values())])
    notes = ["Each figure is the highest of all ranks."] if len(attempt.ranks) > 1 else []
    return Table(("memory", "start", "end", "peak", "limit"), rows, notes, numbers=4)


class Death(NamedTuple):
    """The explanation of an out-of-memory error or a kill."""

    text: str

    @property
    def headline(self) -> str:
        return self.text.partition("\n")[0]

    @property
    def rows(self) -> list[tuple[str, list[str]]]:
        """Each label with its texts, the fix first. They are read from the text, which is all that old records have."""
        rows: list[tuple[str, list[str]]] = []
        for line in self.text.split("\n")[1:]:
            labelled = re.fullmatch(r"  (\S.{7}\S*) (.*)", line)
            if labelled or not rows:
                rows.append((labelled[1].strip() if labelled else "", []))
            rows[-1][1].append(labelled[2] if labelled else line.strip())
        return sorted(rows, key=lambda pair: pair[0] != "Fix")


def deaths(attempt: Attempt) -> list[Death]:
    """One explanation for each kind of death, from the first rank that died of it."""
    alike: dict[tuple[object, ...], list[Rank]] = {}
    for rank in attempt.ranks_with("oom"):
        entry = rank.last["oom"]
        alike.setdefault(("oom", entry["cause"] or entry["verdict"]), []).append(rank)
    for rank in attempt.ranks_with("killed"):
        alike.setdefault(("killed", rank.killed["signal"], bool(rank.killed["location"])), []).append(rank)
    found = []
    for (kind, *_), ranks in alike.items():
        text = ranks[0].last["oom"]["message"] if kind == "oom" else _killed(ranks[0].killed)
        found.append(Death(_rank_prefix(ranks, attempt) + text))
    return found[:MAX_FINDINGS]


def _finding(group: Group, attempt: Attempt) -> str:
    """The message that the run printed, with the ranks that share it and when it was reported."""
    text = _rank_prefix(group.ranks, attempt) + message(group.shown)
    if group.finding.status == "resolved":
        text += row("At", group.finding.location)
    return text + row("Seen", history(group))


def history(group: Group) -> str:
    """When the finding's status changed."""
    worst = group.worst
    rank = worst.rank
    if group.is_between_runs:
        number = rank.last.get("runs", {}).get("number", 1)
        return f"as run {number:,} began"
    text = ", ".join(f"{status} at {rank.step_name} {step:,}" for step, status in worst.changes)
    changed_at, _ = worst.changes[-1]
    if worst.step > changed_at:
        text += f"; figures as of {rank.step_name} {worst.step:,}"
    if len(numbers(group.ranks)) > 1:
        text += f" (rank {rank.number}, the worst)"
    return text


def more_findings(attempt: Attempt) -> str:
    return f"and {count(len(attempt.groups) - MAX_FINDINGS, 'more finding')}; --json lists all"


def name_ranks(ranks: Iterable[Rank]) -> str:
    """Such as `rank 3`, `ranks 0-7, 9` or `500 ranks (0, 2, 4, 6, 8, 10, ...)`."""
    values = numbers(ranks)
    firsts = sorted(set(values) - {value + 1 for value in values})
    lasts = sorted(set(values) - {value - 1 for value in values})
    spans = [f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)]
    text = ", ".join(spans[:_MAX_SPANS])
    if len(spans) > _MAX_SPANS:
        return f"{len(values):,} ranks ({text}, ...)"
    return f"ranks {text}" if len(values) > 1 else f"rank {text}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")


def _rank_prefix(ranks: list[Rank], attempt: Attempt) -> str:
    return f"{name_ranks(ranks)}: " if attempt.start["ranks"] > 1 else ""


def _levels(sweep: SweepRecord) -> str:
    """How much memory was in use as the first run of a process began, and as its last did."""
    text = f"Across {count(sweep.runs, 'run')} of one process"
    for memory, _, points in sweep.curves:
        first_run, first_size = points[0]
        last_run, last_size = points[-1]
        text += (
            f"\n  Memory {place(memory)}: {format_bytes(first_size)} as run {first_run:,.0f} began, "
            f"{format_bytes(last_size)} as run {last_run:,.0f} did"
        )
    return text


def _accounts(rows: list[GrowthRow]) -> list[str]:
    """A table for each memory that has grown by enough to matter."""
    tables = []
    for memory in dict.fromkeys(each.memory for each in rows):
        own = [each for each in rows if each.memory == memory]
        if max(each.bytes for each in own) < MIB:
            continue
        lines = [f"Growth {place(memory)} since the first step: {format_bytes(sum(each.bytes for each in own))}"]
        lines += [f"  {format_bytes(each.bytes):>10}  {each.reason:11}  {each.label}" for each in own[:_MAX_ROWS]]
        tables.append("\n".join(lines))
    return tables[:_MAX_MISSING]


def _unmeasured(attempts: list[Attempt]) -> str:
    """The clause that follows a verdict for which some growth has no explanation, or some reading could not be had."""
    text = ""
    sizes = [pair for attempt in attempts for pair in attempt.unexplained.items()]
    if sizes:
        largest = sorted(sizes, key=lambda pair: pair[1])[-_MAX_MISSING:]
        text += f"; {describe_unexplained(dict(largest))}"
    for clause in caveats([each for attempt in attempts for each in attempt.growth]):
        text += f"; {clause}"
    subjects = sorted({subject for attempt in attempts for subject in attempt.missing})
    if len(subjects) > _MAX_MISSING:
        subjects[_MAX_MISSING:] = [count(len(subjects) - _MAX_MISSING, "other reading")]
    if subjects:
        text += f"; {', '.join(subjects)} could not be measured"
    return text


def _leaking(attempts: list[Attempt]) -> int:
    return sum(attempt.verdict == "leak" for attempt in attempts)


def _killed(entry: Entry) -> str:
    text = "died"
    if number := entry["signal"]:
        names = {each.value: each.name for each in signal.Signals}
        text = "killed by " + names.get(number, f"signal {number}")
    if entry["used"]:
        text += f" with {format_bytes(entry['used'])} in use"
    if entry["limit"]:
        text += f"; the limit was {format_bytes(entry['limit'])}"
    if entry["location"]:
        text += row("At", Location(**entry["location"]))
        text += row("", "This line was running as memory neared the limit.")
    return text
