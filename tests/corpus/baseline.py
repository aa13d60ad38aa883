"""Stores every run's findings and marks, and says how a later scoring differs from them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Runs = dict[str, dict[str, Any]]

STORED = Path(__file__).with_name("baseline.json")
_FIELDS = ("status", "cause", "holder", "source", "advice")


def load(file: Path) -> Runs:
    return json.loads(file.read_text())


def save(file: Path, runs: Runs) -> None:
    """Replace these runs in the file and keep the others. Each takes a line, so that a diff shows which changed."""
    stored = load(file) if file.exists() else {}
    stored.update({name: _kept(run) for name, run in runs.items()})
    lines = [f"{json.dumps(name)}: {json.dumps(stored[name])}" for name in sorted(stored)]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def worse(earlier: Runs, runs: Runs) -> Iterator[str]:
    """A line for each run that misses a mark which it did not miss before."""
    for name, run in runs.items():
        before = earlier.get(name, {"missed": []})["missed"]
        lost = [mark for mark in _missed(run) if mark not in before]
        if lost:
            yield f"{name}: now misses {' '.join(lost)}"


def changes(earlier: Runs, runs: Runs) -> Iterator[str]:
    """A line for each field of the findings that differs, for better or worse."""
    for name, run in runs.items():
        if name not in earlier:
            yield f"{name}: not in the baseline"
            continue
        for field in _FIELDS:
            before = [each[field] for each in earlier[name]["findings"]]
            now = [each[field] for each in _kept(run)["findings"]]
            if before != now:
                yield f"{name}: {field} was {before}, is {now}"
            if len(before) != len(now):
                break


def _missed(run: dict[str, Any]) -> list[str]:
    return [mark for mark, held in run["marks"].items() if not held]


def _kept(run: dict[str, Any]) -> dict[str, Any]:
    # Measured figures differ from run to run.
    findings = [{**each, "advice": re.sub(r"\b\d[\d.,]*", "N", each["advice"])} for each in run["findings"]]
    return {"missed": _missed(run), "findings": findings}
