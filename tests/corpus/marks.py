"""Holds a run's findings against its truth."""

from __future__ import annotations

from collections.abc import Container, Iterable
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
# A heap that fragments gains about what its label says, and one that does not gains a twentieth of that.
FRAGMENTED_SHARE = 1 / 8


def fault_happened(truth: dict[str, Any], result: dict[str, Any]) -> bool:
    """Whether glibc's heap fragments depends on where earlier blocks happen to lie, so that is measured."""
    if truth["cause"] != "allocator_growth":
        return True
    return result["peak_rise"] >= FRAGMENTED_SHARE * truth["bytes_per_period"] * result["steps"]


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
