#!/usr/bin/env python3
"""Score the installed leakcb, with its default policy, on the cases.

Every leaky case runs twice, with its fault and with its repair; a healthy case runs once.
The branch not taken is cut from the source first, so a faulty run never shows its own repair.
Exits 1 when a run fails or a rate falls short of its target; with --compare, when a run misses a mark that it had.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import baseline
from marks import TARGETS, fault_happened, judge_clean, judge_leaky, summarise
from running import start

CASES = Path(__file__).resolve().with_name("cases")


def find_cases(folders: list[Path]) -> dict[str, Path]:
    """Every script with a truth beside it, at any depth."""
    cases: dict[str, Path] = {}
    for path in sorted({path for folder in folders for path in folder.resolve().rglob("*.py")}):
        if path.with_suffix(".json").exists() and cases.setdefault(path.stem, path) != path:
            sys.exit(f"{path} has the name of {cases[path.stem]}; rename one of them")
    return cases


def truth_of(case: Path) -> dict[str, Any]:
    return json.loads(case.with_suffix(".json").read_text())


def judge(truth: dict[str, Any], leaky: bool, folder: Path, wait_status: int) -> dict[str, Any]:
    output = (folder / "output.txt").read_text(errors="replace")
    finished = (folder / "result.json").exists()
    nothing = {"steps": 0, "told_at": {}, "leak_at": {}, "findings": []}
    result = json.loads((folder / "result.json").read_text()) if finished else nothing
    if leaky and finished:
        leaky = fault_happened(truth, result)
    marks = judge_leaky(truth, result) if leaky else judge_clean(result)
    if not finished:
        marks = dict.fromkeys(marks, False)
        output += f"\nthe run did not finish (exit {os.waitstatus_to_exitcode(wait_status)})"
    return {**result, "finished": finished, "marks": marks, "output": output}


def show(name: str, row: dict[str, Any], verbose: bool) -> None:
    missed = [mark for mark, held in row["marks"].items() if not held]
    verdict = "FAILED" if not row["finished"] else "missed " + " ".join(missed) if missed else "ok"
    told, leak = (min(row[key].values(), default="-") for key in ("told_at", "leak_at"))
    print(f"{name:42} told {told:>5} leak {leak:>5} of {row['steps']:<5} {verdict}")
    for finding in row["findings"] if missed or verbose else []:
        print("    {status} | {cause} | {holder} | {source} | {advice}".format(**finding))
    if verbose or not row["finished"]:
        print(row["output"] if verbose else row["output"][-600:])


def run_all(cases: dict[str, Path], jobs: int, verbose: bool, disguised: bool) -> dict[str, dict[str, Any]]:
    waiting = []
    for name, path in cases.items():
        truth = truth_of(path)
        modes = {"leaky": True, "fixed": False} if truth["leaks"] else {"healthy": False}
        waiting += [(f"{name}:{mode}", path, truth, leaky) for mode, leaky in modes.items()]
    rows: dict[str, dict[str, Any]] = {}
    running: dict[int, tuple[str, dict[str, Any], bool]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        while waiting or running:
            while waiting and len(running) < jobs:
                name, path, truth, leaky = waiting.pop(0)
                running[start(path, leaky, Path(scratch, name), disguised)] = (name, truth, leaky)
            pid, wait_status = os.wait()
            if pid in running:
                name, truth, leaky = running.pop(pid)
                rows[name] = judge(truth, leaky, Path(scratch, name), wait_status)
                show(name, rows[name], verbose)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="cases to run; all by default")
    parser.add_argument(
        "--cases", type=Path, nargs="+", action="extend", metavar="DIR", help="folders of cases; all by default"
    )
    parser.add_argument("--set", help="only the cases of this set, such as sample or round4")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="print what each run printed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every run's result here")
    parser.add_argument("--disguise", action="store_true", help="rename the cases' identifiers, and hide their source")
    with_file = {"type": Path, "nargs": "?", "const": baseline.STORED, "metavar": "FILE"}
    parser.add_argument("--compare", **with_file, help="compare the findings with the baseline")
    parser.add_argument("--save", **with_file, help="put the findings into the baseline")
    parser.add_argument("--marks", nargs="+", choices=TARGETS, default=TARGETS, help="those that decide the exit code")
    parser.add_argument("--strict", action="store_true", help="one miss of such a mark is a failure")
    parser.add_argument("--steady", action="store_true", help="simulate leakcb's clock, so that load changes nothing")
    args = parser.parse_args()
    for folder in args.cases or ():
        if not find_cases([folder]):
            parser.error(f"no cases in {folder}; the names of cases go before --cases")
    available = find_cases(args.cases or [CASES])
    if unknown := set(args.names) - set(available):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    cases = {name: available[name] for name in args.names or available}
    if args.set:
        cases = {name: path for name, path in cases.items() if truth_of(path).get("set") == args.set}
    if not cases:
        parser.error(f"none of these cases is in the set {args.set}")
    if args.jobs < 1:
        parser.error(f"--jobs is {args.jobs}; pass 1 or more")
    try:
        earlier = baseline.load(args.compare) if args.compare else None
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.compare}: {error}")
    if importlib.util.find_spec("leakcb") is None:
        sys.exit("leakcb is not installed")

    sys.dont_write_bytecode = True
    # A case's own threads would each start a team of threads, which spin while other runs have the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    import lightning  # noqa: F401
    from transformers import Trainer  # noqa: F401

    if args.steady:
        from leakcb.support import clock

        clock.default = clock.SimulatedClock

    rows = run_all(cases, args.jobs, args.verbose, args.disguise)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    if args.save:
        baseline.save(args.save, rows)

    summary, short = summarise(rows.values(), args.marks, strict=args.strict)
    print(summary)
    if earlier is None:
        return int(short)
    worse = list(baseline.worse(earlier, rows))
    print(*baseline.changes(earlier, rows), *worse, sep="\n")
    print(f"{len(worse)} of {len(rows)} runs are worse than in {args.compare}")
    return int(bool(worse))


if __name__ == "__main__":
    sys.exit(main())
