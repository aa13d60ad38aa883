"""After a kill: adds what was seen from outside to the run record, and prints the verdict."""

from __future__ import annotations

import json
import signal
import socket
import subprocess
import time
from pathlib import Path

from leakcb.launcher.outside.members import Member, Members
from leakcb.launcher.settings import Settings
from leakcb.model.folders import AnyPath, RemotePath, locate
from leakcb.model.sizes import format_bytes
from leakcb.record import lines, writer
from leakcb.record.rank_files import rank_files
from leakcb.support import console

_UNSAVED = "the job had to be killed, so no checkpoint was saved"


def report_kill(members: Members, child: subprocess.Popen[bytes], settings: Settings, *, stopped: bool) -> None:
    victim = _victim(members, child, stopped=stopped)
    if victim is None:
        return
    use = victim.last_use
    if stopped:
        reason = f"host memory passed memory_limit ({format_bytes(use.limit)})"
        console.warn(f"leakcb: the policy stopped the run, as {reason}; {_UNSAVED}")
    number = signal.SIGKILL if stopped else -child.returncode if victim.pid == child.pid else None
    where = use.location and {"file": use.location.file, "line": use.location.line, "source": use.location.source}
    owner = _owner(victim, members)
    entry = {"type": "killed", "time": round(time.time(), 3), "step": owner.state.get("step", 0), "signal": number}
    entry.update(location=where, used=use.used, limit=use.limit)
    from leakcb.report.reading import read_run
    from leakcb.report.summary import summary

    try:
        path = _find_record(owner) or _start_record(owner, settings)
        before = path.read_bytes()
        added = [entry]
        if stopped:
            abort = {"type": "action", "trigger": "oom_soon", "action": "abort", "result": _UNSAVED}
            added.insert(0, {**abort, "time": entry["time"], "step": entry["step"]})
        line = lines.encode(added)
        if not before.endswith(b"\n"):  # The kill tore the last line, and only a `killed` entry may follow one.
            line = b"\n" + lines.encode([entry])
        if isinstance(path, RemotePath):
            path.write_bytes(before + line)
        else:
            writer.append(path, line)
        console.warn(summary(read_run(path.parent.parent).latest()))
    except (OSError, ValueError) as error:
        amount = f"{format_bytes(use.used)} of {format_bytes(use.limit)}"
        running = f"\n  {'Running':8} {use.location}" if use.location else ""
        console.warn(f"leakcb: killed at {amount}; the run record cannot be kept ({error}){running}")


def _victim(members: Members, child: subprocess.Popen[bytes], *, stopped: bool) -> Member | None:
    """The process that was killed first. Others die of that: torchrun stops ranks, and a DataLoader raises."""
    if child.returncode == 0 and not stopped:
        return None
    dead = [member for member in members.all if member.pid and not member.state.get("left")]
    dead = [each for each in dead if (child.returncode < 0 if each.pid == child.pid else each.gone_at or stopped)]
    ranks = [each for each in dead if each.pid == child.pid or "log_dir" in each.state]
    # torchrun stops the healthy ranks when one has raised an error; that is no kill.
    left = [each.gone_at for each in members.all if each.state.get("left") and each.gone_at and "log_dir" in each.state]
    first = min(ranks, key=lambda each: each.gone_at or float("inf"), default=None)
    if first and first.pid != child.pid and any(when < (first.gone_at or float("inf")) for when in left):
        first = None
    return next((each for each in reversed(dead) if each.last_use.location), first)


def _owner(victim: Member, members: Members) -> Member:
    """A DataLoader worker has no record, so its rank's takes the entry."""
    parents = [each for each in members.all if each.pid == victim.state["parent"] and "log_dir" in each.state]
    return parents[0] if parents and "log_dir" not in victim.state else victim


def _find_record(member: Member) -> AnyPath | None:
    """The newest record that this process has started."""
    if "log_dir" not in member.state:
        return None
    log_dir, pattern = locate(member.state["log_dir"]), f"rank*/{lines.FILE_NAME}"
    found: list[tuple[float, AnyPath]] = []
    for path in log_dir.glob(pattern) if isinstance(log_dir, Path) else log_dir.rglob(pattern):
        try:
            with path.open("rb") as file:
                start = json.loads(file.readline())
            if (start["pid"], start["host"]) == (member.pid, socket.gethostname()):
                found.append((start["time"], path))
        except (OSError, ValueError, KeyError, TypeError):
            continue
    began, newest = max(found, key=lambda pair: pair[0], default=(0.0, None))
    # A container gives each attempt the same pid, so a record from before this process started is not its own.
    return newest if began >= member.started - 1 else None


def _start_record(member: Member, settings: Settings) -> AnyPath:
    state = member.state
    rank, ranks = (int(text) if text and text.isdigit() else 0 for text in state["launched_as"])
    rank, ranks = state.get("rank", rank), state.get("ranks", max(ranks, rank + 1))
    log_dir = locate(state.get("log_dir") or settings.log_dir or settings.default_log_dir)
    start = {"type": "start", "time": round(member.started, 3), "format": lines.FORMAT}
    start.update(run=Path(settings.default_log_dir).name, rank=rank, ranks=ranks)
    start.update(host=socket.gethostname(), pid=member.pid)
    return rank_files(log_dir, start).open() / lines.FILE_NAME
