"""Hand-built run records."""

import dataclasses
import json
from pathlib import Path

from leakcb.model.findings import Finding, Location
from leakcb.model.sizes import MIB

STORED = Path(__file__).parent / "format1"
"""A real aborted run, with fewer samples. Never regenerate it: every release must open it."""
BEGAN = 1_700_000_000
HOSTILE = "</title></svg><script>alert(1)</script><img src=x onerror=alert(1)>\x1b[2J\u202e\ud800$\\frac{$\nforged"


def entry(type_, step, **fields):
    return {"type": type_, "time": BEGAN + step, "step": step, **fields}


def sample(step, used=None, **more):
    values = {"host/used": used or (500 + step) * MIB, "host/limit": 1000 * MIB, **more}
    return entry("sample", step, phase="train", values=values)


def finding(step, status="leak", *, number=1, **fields):
    where = Location("train.py", 7, "kept.append(loss)")
    told = Finding(status, "autograd_graph", "host", "kept[*]", where, MIB, explanation="It is kept.", fix="Drop it.")
    told = dataclasses.replace(told, **fields)
    context = [[told.location.line - 1, "    loss = step()"], [told.location.line, "    " + told.location.source]]
    return entry("finding", step, id=number, finding=dataclasses.asdict(told), context=context)


def killed(step, **fields):
    location = {"file": "train.py", "line": 9, "source": "for item in big:"}
    return entry(
        "killed", step, **{"signal": 9, "location": location, "used": 990 * MIB, "limit": 1000 * MIB, **fields}
    )


def end(step=100, outcome="finished"):
    return entry("end", step, outcome=outcome)


def write(log_dir, *entries, rank=0, attempt=1, **start):
    folder = log_dir / (f"rank{rank}" + f"-attempt{attempt}" * (attempt > 1))
    folder.mkdir(parents=True)
    header = {"type": "start", "time": BEGAN + attempt, "format": 1, "run": f"run{attempt}", "rank": rank, "ranks": 1}
    header |= {"attempt": attempt, "host": "node1", "pid": 1, **start}
    path = folder / "record.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in (header, entry("stage", 0, name="fit"), *entries)))
    return path


def hostile(log_dir):
    """Every text field holds markup, terminal escapes and a line break."""
    text = dict.fromkeys(("holder", "contents", "explanation", "fix", "cause"), HOSTILE)
    part = {"name": HOSTILE, "kind": HOSTILE, "bytes": MIB}
    row = {"holder": HOSTILE, "device": HOSTILE, "kind": HOSTILE, "tensors": 1, "bytes": MIB}
    return write(
        log_dir,
        *(sample(step, **{f"{HOSTILE}/allocated": MIB}) for step in (1, 50)),
        finding(20, location=Location(HOSTILE, 7, HOSTILE), **text),
        finding(30, number=2, memory=HOSTILE, holder="x" * 5000),
        entry("action", 20, trigger=HOSTILE, action=HOSTILE, result=HOSTILE),
        entry("holders", 20, holders=[row]),
        entry("oom", 50, verdict=HOSTILE, message=HOSTILE.replace("\n", ""), memory=HOSTILE, parts=[part]),
        killed(50, location={"file": HOSTILE, "line": 1, "source": HOSTILE}),
        run=HOSTILE,
        host=HOSTILE,
    )
