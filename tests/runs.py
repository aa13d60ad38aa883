"""What the tests of whole runs share."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import forks
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parent.parent
MIB = 1 << 20
FRAMEWORKS = ("lightning", "transformers")
QUIET = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def block(kib=64):
    return torch.ones(kib * 256)


def events(log_dir):
    (file,) = Path(log_dir).rglob("events.out.tfevents.*.leakcb.*")
    return EventAccumulator(str(file), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def record(log_dir, kind):
    lines = [line for file in sorted(Path(log_dir).rglob("record.jsonl")) for line in file.read_text().splitlines()]
    return [entry for entry in map(json.loads, lines) if entry["type"] == kind]


def python(*arguments, cwd, **environment):
    """Run a new interpreter to the end; return the exit code and everything printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def forked(groups, *arguments, cwd):
    """As `python`, for a file or `-m`, but in a fork that has these `groups` of forks.py imported already."""
    with tempfile.TemporaryDirectory() as folder:
        process = forks.Process(groups, arguments, cwd, Path(folder, "output"))
        return process.wait(), process.output


def imported_by(text):
    """The frameworks that a script would import by itself."""
    lightning, transformers = (re.search(rf"(import|from) [\w, ]*\b{name}", text) for name in FRAMEWORKS)
    if lightning:
        return forks.BOTH if transformers else forks.LIGHTNING
    if transformers:
        return forks.TRANSFORMERS
    return forks.DYNAMO if re.search(r"\boptim\b|torch\.compile|_dynamo", text) else forks.TORCH


def script(text, folder, **environment):
    """Run `text` as job.py, which must succeed, and return everything printed.

    It runs in a fork, unless it has an `environment` of its own. A test about imports or start-up needs `python`.
    """
    (folder / "job.py").write_text(text)
    if environment:
        code, output = python("job.py", cwd=folder, **environment)
    else:
        code, output = forked(imported_by(text), "job.py", cwd=folder)
    assert code == 0, output
    return output
