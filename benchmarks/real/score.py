#!/usr/bin/env python3
"""Scores leakcb on leaks in released libraries, which run unedited under `leakcb run`. See README.md beside this file.

Exits with 1 if a rate falls short of its target, or if a run fails.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TARGETS = {"caught": 0.9, "cause": 0.9, "named": 0.8, "no_false_claim": 1, "cheap": 1, "no_false_leak": 1, "quiet": 1}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "leakcb-real")
LEAKCB = [sys.executable, "-m", "leakcb"]
LONGEST_RUN_SECONDS = 600
# A leaking run may take this much more CPU time when it is watched.
COST_SHARE, COST_SECONDS = 0.1, 8


@dataclass
class Run:
    """What one run of a driver has cost, printed and found."""

    failed: bool
    seconds: float
    said: str
    findings: list[dict[str, Any]] = field(default_factory=list)


def install(requirement: str) -> Path:
    """Without its dependencies, into a folder whose name makes leakcb take it for a library."""
    folder = CACHE / requirement.replace("==", "-") / "site-packages"
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--disable-pip-version-check"]
        subprocess.run([*pip, "--target", folder, requirement], check=True)
    return folder


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(driver: list[str], requirements: list[str], *, watched: bool) -> Run:
    folders = [*map(str, map(install, requirements)), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(folders), "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    launcher = [*LEAKCB, "run", "--log-dir", "logs"] if watched else [sys.executable]
    command = ["timeout", "--kill-after", "5", str(LONGEST_RUN_SECONDS), *launcher, *driver]
    with tempfile.TemporaryDirectory() as scratch:
        began = cpu_seconds()
        done = subprocess.run(command, cwd=scratch, env=os.environ | settings, capture_output=True, text=True)
        result = Run(done.returncode != 0, cpu_seconds() - began, done.stderr)
        if watched:
            report = subprocess.run([*LEAKCB, "report", "logs", "--json"], cwd=scratch, capture_output=True)
            runs = json.loads(report.stdout or "{}").get("runs", [])
            result.findings = [finding for each in runs for finding in each["findings"]]
    return result


def text_of(finding: dict[str, Any]) -> str:
    source = (finding["location"] or {}).get("source")
    return f"{finding['holder']} | {source} | {finding['explanation']} {finding['fix']}"


def judge_faulty(truth: dict[str, Any], watched: Run) -> dict[str, bool]:
    marks = dict.fromkeys(("caught", "cause", "named"), False)
    if top := next((each for each in watched.findings if each["status"] != "resolved"), None):
        in_file = (top["location"] or {}).get("file", "").endswith(truth.get("file", ""))
        marks["caught"] = top["status"] == "leak"
        marks["cause"] = top["cause"] in truth["causes"]
        marks["named"] = in_file and any(word in text_of(top) for word in truth["names"])
    return marks | {"no_false_claim": not any(word in watched.said for word in truth["lacks"])}


def judge_clean(watched: Run) -> dict[str, bool]:
    return {
        "no_false_leak": all(each["status"] != "leak" for each in watched.findings),
        "quiet": not watched.findings and "unexplained" not in watched.said,
    }


def score(path: Path, *, timed: bool) -> tuple[dict[str, bool], list[Run]]:
    """A program whose truth names no faulty release is a healthy control."""
    truth = json.loads(path.with_suffix(".json").read_text())
    driver, needs = [str(path)], truth["needs"]
    if "faulty" not in truth:
        clean = run(driver, needs, watched=True)
        return judge_clean(clean), [clean]
    faulty = run(driver, truth["faulty"] + needs, watched=True)
    runs = [faulty]
    marks = judge_faulty(truth, faulty)
    if timed:
        plain = run(driver, truth["faulty"] + needs, watched=False)
        runs.append(plain)
        marks["cheap"] = faulty.seconds <= (1 + COST_SHARE) * plain.seconds + COST_SECONDS
    if "fixed" in truth:
        clean = run(driver + truth.get("fixed_arguments", []), truth["fixed"] + needs, watched=True)
        runs.append(clean)
        marks |= judge_clean(clean)
    return marks, runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases, or folders of cases; all by default")
    parser.add_argument("--cases", type=Path, default=Path(__file__).parent / "cases", help="where to look for them")
    parser.add_argument("--untimed", action="store_true", help="leave out the unwatched runs, and the mark `cheap`")
    parser.add_argument("--verbose", action="store_true", help="print all that leakcb said")
    options = parser.parse_args()
    drivers = [path.with_suffix(".py") for path in sorted(options.cases.resolve().rglob("*.json"))]
    drivers = [path for path in drivers if not options.names or {path.stem, path.parent.name} & set(options.names)]
    if not drivers:
        parser.error(f"there is no such case under {options.cases}")

    scores = []
    failures = 0
    for path in drivers:
        marks, runs = score(path, timed=not options.untimed)
        scores.append(marks)
        missed = [mark for mark, held in marks.items() if not held]
        seconds = ", ".join(f"{each.seconds:.0f} s" for each in runs)
        print(f"{path.stem:32} {seconds:20} {'missed ' + ' '.join(missed) if missed else 'ok'}", flush=True)
        for each in runs:
            failures += each.failed
            if each.failed:
                print(f"A run failed:\n{each.said[-1000:]}")
            elif (missed or options.verbose) and "leakcb:" in each.said:
                print(each.said[each.said.index("leakcb:") :], flush=True)

    is_short = failures > 0
    for mark, target in TARGETS.items():
        if held := [marks[mark] for marks in scores if mark in marks]:
            is_below = sum(held) < int(target * len(held) + 0.5)
            is_short |= is_below
            print(f"{mark} {sum(held)}/{len(held)}{'!' * is_below}", end=", ")
    print(f"failed runs {failures}")
    return int(is_short)


if __name__ == "__main__":
    sys.exit(main())
