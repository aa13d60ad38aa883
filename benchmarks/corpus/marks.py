"""Holds a run's findings against its truth, and against another run's."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import Any

TARGETS = {
    "caught": 0.95,
    "early": 0.85,
    "live": 0.70,
    "cause": 0.90,
    "holder": 0.90,
    "line": 0.80,
    "fix": 0.80,
    "single": 0.90,
    "no_false_leak": 1.00,
    "quiet": 0.85,
}
EARLY_SHARE = 0.6
MAX_HOLDER_CHARS = 120


def judge_leaky(truth: dict[str, Any], result: dict[str, Any]) -> dict[str, bool]:
    standing = [f for f in result["findings"] if f["status"] != "resolved"]
    top = standing[0] if standing else {"status": "", "cause": "", "holder": "", "advice": "", "source": []}
    causes = [truth["cause"], *truth["also_acceptable"]]
    onset = truth.get("starts_at", 0.0)
    deadline = result["steps"] * (onset + EARLY_SHARE * (1 - onset))
    marks = {
        "caught": top["status"] in ("leak", truth.get("status")),
        "early": any(step <= deadline for cause, step in result["told_at"].items() if cause in causes),
        "live": any(step < result["steps"] for cause, step in result["leak_at"].items() if cause in causes),
        "cause": top["cause"] in causes,
        "line": any(line in truth["lines"] for line in top["source"]),
        "single": len(standing) == 1,
    }
    if "status" in truth:  # a note is enough, so no policy need act
        del marks["live"]
    if "fix_has" in truth:
        marks["fix"] = any(word in top["advice"] for word in truth["fix_has"])
    if truth["holder"]:
        named = any(word in top["holder"] for word in truth["holder"])
        marks["holder"] = named and len(top["holder"]) <= MAX_HOLDER_CHARS
    return marks


def judge_clean(result: dict[str, Any]) -> dict[str, bool]:
    ever_leak = bool(result["leak_at"]) or any(f["status"] == "leak" for f in result["findings"])
    return {"no_false_leak": not ever_leak, "quiet": not result["told_at"] and not result["findings"]}


def summarise(
    rows: Iterable[dict[str, Any]], deciding: Container[str] = TARGETS, *, strict: bool = False
) -> tuple[str, bool]:
    """The rates as one line, and whether a deciding one is short of its target or a run failed.

    With `strict`, each deciding mark must hold in every run.
    """
    rows = list(rows)
    failed = sum(not row["finished"] for row in rows)
    short, summary = bool(failed), []
    for mark, target in TARGETS.items():
        if held := [row["marks"][mark] for row in rows if mark in row["marks"]]:
            below = sum(held) / len(held) < (1 if strict and mark in deciding else target)
            short |= below and mark in deciding
            summary.append(f"{mark} {sum(held)}/{len(held)}{'!' if below else ''}")
    return ", ".join([*summary, f"failed runs {failed}"]), short


def differences(earlier: dict[str, dict[str, Any]], rows: dict[str, dict[str, Any]]) -> Iterator[str]:
    """A line for each of `rows` whose statuses and causes are not the earlier run's, or that has none to compare."""
    for name, row in rows.items():
        before, now = _verdict(earlier.get(name)), _verdict(row)
        if before != now or not row["finished"]:
            yield f"{name}: {before} before, {now} now"


def _verdict(row: dict[str, Any] | None) -> str:
    if row is None or not row["finished"]:
        return "no result"
    return " + ".join(sorted(f"{each['status']} ({each['cause']})" for each in row["findings"])) or "no finding"
