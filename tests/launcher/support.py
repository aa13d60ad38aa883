"""Runs `leakcb run` as a real process on a small script."""

import json
import os
import signal
import subprocess
import sys
import textwrap

RUN = [sys.executable, "-m", "leakcb", "run"]


def write(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")


def environment(**more):
    return {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **more}


def run(folder, *arguments, env=None, **options):
    command = [*RUN, *arguments]
    return subprocess.run(command, cwd=folder, env=environment(**env or {}), capture_output=True, text=True, **options)


def start(folder, *arguments):
    """In a process group of its own, with a pipe for each stream."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*RUN, *arguments]
    return subprocess.Popen(
        command, cwd=folder, env=environment(), text=True, start_new_session=True, preexec_fn=_hear_interrupts, **pipes
    )


def _hear_interrupts():
    """A suite that a shell has started in the background ignores SIGINT, and its children would too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def records(folder):
    return sorted(folder.rglob("record.jsonl"))


def entries(path, kind):
    lines = [json.loads(line) for line in path.read_text().splitlines() if line.endswith("}")]
    return [line for line in lines if line["type"] == kind]


def findings(path):
    return list({entry["id"]: entry["finding"] for entry in entries(path, "finding")}.values())


def leaks(path):
    """The holder and the source of each leak."""
    found = [each for each in findings(path) if each["status"] == "leak"]
    return [(each["holder"], each["location"] and each["location"]["source"]) for each in found]
