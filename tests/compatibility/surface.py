"""Observes what leakcb promises, through its public names alone.

`stored/<commit>/` holds what a release gave. To add one, put its policy files in `stored/<commit>/policies`, and run
`python surface.py <commit>` in an empty folder with that commit first on `PYTHONPATH`. Never change what is stored.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pickle
import re
import runpy
import socket
import sys
from pathlib import Path
from unittest import mock

import torch
from hydra import compose, initialize
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import leakcb

STORED = Path(__file__).absolute().parent / "stored"
# Each stored log folder, with the file that has its report.
REPORTS = {"run": "report.json", "oom": "oom_report.json", "sweep": "sweep_report.json"}
METHODS = ("step", "epoch_end", "watch", "close")
ATTRIBUTES = {
    "LeakMonitor": ("findings", "__enter__", "__exit__"),
    "LeakCallback": ("findings", "monitor"),
    "LeakError": ("findings",),
    "census": ("rows", "total_bytes", "notes", "__sub__"),
    "census row": ("holder", "device", "kind", "tensors", "bytes"),
    "peak": ("device", "total_bytes", "location", "notes", "rows"),
    "peak row": ("holder", "kind", "bytes"),
}
COMMANDS = {
    "no command": [],
    "unknown command": ["nothing"],
    "report of a leak": ["report", "{release}/run"],
    "report of a clean run": ["report", "{release}/clean", "--latest", "--json"],
    "report of nothing": ["report", "missing"],
    "report with a page": ["report", "{release}/run", "--html", "page.html"],
    "census of nothing": ["census", "missing"],
    "run of nothing": ["run", "missing.py"],
    "run with a bad policy": ["run", "--policy", "missing.yaml", "-m", "this"],
    "run of a script that fails": ["run", "--policy", "abort", "--log-dir", "logs", "exit7.py"],
}


def signatures():
    """Each parameter as its name, kind and default."""
    callables = {name: getattr(leakcb, name) for name in leakcb.__all__}
    callables |= {f"LeakMonitor.{name}": getattr(leakcb.LeakMonitor, name) for name in METHODS}
    return {
        name: [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(value).parameters.values()
        ]
        for name, value in callables.items()
    }


def attributes():
    kept = torch.ones(1000)
    census = leakcb.census()
    del kept
    objects = {"LeakMonitor": leakcb.LeakMonitor(), "LeakCallback": leakcb.LeakCallback(), "census": census}
    objects |= {"LeakError": leakcb.LeakError(""), "census row": census.rows[0]}
    peak = leakcb.peak(lambda: torch.ones(100_000).sum())
    objects |= {"peak": peak, "peak row": peak.rows[0]}
    found = {name: [each for each in ATTRIBUTES[name] if hasattr(value, each)] for name, value in objects.items()}
    for kind in (leakcb.Finding, leakcb.Event):
        found[kind.__name__] = [field.name for field in dataclasses.fields(kind)]
    return found


def presets():
    with initialize(version_base=None):
        return {
            name: OmegaConf.to_container(compose(overrides=[f"+leakcb_policy={name}"]).leakcb_policy)
            for name in ("warn", "empty_cache", "snapshot", "guard", "abort")
        }


def command(*arguments):
    """Return the exit code and what was printed."""
    output = io.StringIO()
    with mock.patch.object(sys, "argv", ["leakcb", *arguments]), contextlib.redirect_stdout(output):
        try:
            runpy.run_module("leakcb", run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0, output.getvalue()
    return 0, output.getvalue()


def flags():
    texts = {name: command(name, "--help")[1] for name in ("run", "report", "census", "demo")}
    return {name: sorted(set(re.findall(r"^  (--?[a-z-]+)", text, re.MULTILINE))) for name, text in texts.items()}


def exit_codes(release):
    Path("exit7.py").write_text("raise SystemExit(7)")
    return {name: command(*(each.format(release=release) for each in words))[0] for name, words in COMMANDS.items()}


def entries(log_dir):
    return [json.loads(line) for line in Path(log_dir, "rank0/record.jsonl").read_text().splitlines()]


def actions(policy):
    """What a policy file does in a process that is over its limit."""
    monitor = leakcb.LeakMonitor(policy, log_dir=policy.name, checkpoint=lambda: None)
    with contextlib.suppress(leakcb.LeakError), monitor:
        monitor.step()
    done = [each for each in entries(policy.name) if each["type"] == "action"]
    return sorted({f"{each['trigger']} {each['action']}" for each in done})


def leak(log_dir):
    """Run a leak until it is aborted. Return the last event and the error."""
    kept, events = [], []
    on_leak = [events.append, "snapshot", "checkpoint", "abort"]
    try:
        with leakcb.LeakMonitor(log_dir=log_dir, on_leak=on_leak, checkpoint=lambda: None) as monitor:
            for _ in range(200):
                for _ in monitor.watch(range(20)):
                    kept.append(torch.ones(16384))
    except leakcb.LeakError as error:
        return events[-1], error
    raise AssertionError("the leak was not stopped")


def tags(log_dir):
    found = EventAccumulator(str(Path(log_dir, "rank0"))).Reload().Tags()
    return sorted(found["scalars"] + found["tensors"])


def out_of_memory(log_dir):
    with contextlib.suppress(RuntimeError), leakcb.LeakMonitor(log_dir=log_dir) as monitor:
        monitor.step()
        torch.empty(1 << 50, dtype=torch.uint8)


def sweep(log_dir):
    models = []
    for trial in range(6):
        models.append(torch.nn.Linear(2048, 2048))
        with leakcb.LeakMonitor(log_dir=f"{log_dir}/trial{trial}") as monitor:
            for _ in monitor.watch(range(3)):
                models[-1](torch.ones(2048))


def store(release):
    def write(name, text):
        path = release / name
        path.parent.mkdir(parents=True, exist_ok=True)
        for folder in (release, STORED.parent, Path.cwd()):
            text = text.replace(f"{folder}/", "")
        path.write_text(text)

    with mock.patch.object(socket, "gethostname", lambda: "trainer"):
        event, error = leak("run")
        with leakcb.LeakMonitor(log_dir="clean") as monitor:
            monitor.step()
        out_of_memory("oom")
        sweep("sweep")
    for path in [*Path().rglob("record.jsonl"), *Path().glob("run/rank0/snapshots/*")]:
        write(path, path.read_text())
    for log_dir, name in REPORTS.items():
        write(name, command("report", str(release / log_dir), "--json")[1])
    (finding,) = error.findings
    finding = dataclasses.replace(finding, location=dataclasses.replace(finding.location, file="surface.py"))
    event = dataclasses.replace(event, findings=(finding,), log_dir=Path("run"))
    objects = (finding, event, leakcb.LeakError(str(error), [finding]))
    (release / "objects.pickle").write_bytes(pickle.dumps(objects, protocol=4))
    surface = {
        "signatures": signatures(),
        "attributes": attributes(),
        "presets": presets(),
        "policies": {path.name: actions(path) for path in sorted((release / "policies").iterdir())},
        "flags": flags(),
        "exit codes": exit_codes(release),
        "tags": tags("run"),
        "finding": dataclasses.asdict(finding),
    }
    # The innermost lists take one line each.
    text = re.sub(r"\[\n[^][{}]*\]", lambda match: json.dumps(json.loads(match[0])), json.dumps(surface, indent=1))
    write("surface.json", text + "\n")


if __name__ == "__main__":
    store(STORED / sys.argv[1])
