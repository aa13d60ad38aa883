"""What the tests of whole runs share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parent.parent
MIB = 1 << 20
QUIET = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def block(kib=64):
    return torch.ones(kib * 256)


def events(log_dir):
    (file,) = Path(log_dir).rglob("rank0/events.out.tfevents.*")
    return EventAccumulator(str(file), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def record(log_dir, kind):
    lines = [line for file in sorted(Path(log_dir).rglob("record.jsonl")) for line in file.read_text().splitlines()]
    return [entry for entry in map(json.loads, lines) if entry["type"] == kind]


def python(*arguments, cwd, **environment):
    """Run to the end; return the exit code and everything printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def script(text, folder, **environment):
    (folder / "job.py").write_text(text)
    code, output = python("job.py", cwd=folder, **environment)
    assert code == 0, output
    return output
