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
from leakcb.record import lines as record
from leakcb.record import writer
from leakcb.record.rank_files import rank_files
from leakcb.support import console


def tell(members: Members, child: subprocess.Popen[bytes], settings: Settings, *, stopped: bool) -> None:
    victim = _victim(members, child, stopped=stopped)
    if victim is None:
        return
    seen = victim.seen
    if stopped:
        console.warn(
            f"leakcb: the policy stopped the run, as host memory passed memory_limit ({format_bytes(seen.limit)})"
        )
    number = signal.SIGKILL if stopped else -child.returncode if victim.pid == child.pid else None
    where = seen.location and {"file": seen.location.file, "line": seen.location.line, "source": seen.location.source}
    owner = _owner(victim, members)
    entry = {"type": "killed", "time": round(time.time(), 3), "step": owner.news.get("step", 0), "signal": number}
    entry.update(location=where, used=seen.used, limit=seen.limit)
    from leakcb.report.reading import read_run
    from leakcb.report.summary import summary

    try:
        path = _find_record(owner) or _start_record(owner, settings)
        before = path.read_bytes()
        line = b"\n" * (not before.endswith(b"\n")) + json.dumps(entry).encode() + b"\n"
        if isinstance(path, RemotePath):
            path.write_bytes(before + line)
        else:
            writer.append(path, line)
        console.warn(summary(read_run(path.parent.parent).latest()))
    except (OSError, ValueError) as error:
        use = f"{format_bytes(seen.used)} of {format_bytes(seen.limit)}"
        running = f"\n  {'Running':8} {seen.location}" * bool(seen.location)
        console.warn(f"leakcb: killed at {use}; the run record cannot be kept ({error}){running}")


def _victim(members: Members, child: subprocess.Popen[bytes], *, stopped: bool) -> Member | None:
    """One death brings others: torchrun stops the other ranks, and a DataLoader raises when a worker has gone."""
    if child.returncode == 0 and not stopped:
        return None
    dead = [member for member in members.all if member.pid and not member.news.get("left")]
    dead = [each for each in dead if (child.returncode < 0 if each.pid == child.pid else each.gone_at or stopped)]
    ranks = [each for each in dead if each.pid == child.pid or "log_dir" in each.news]
    # torchrun stops the healthy ranks when one has raised an error; that is no kill.
    left = [each.gone_at for each in members.all if each.news.get("left") and each.gone_at and "log_dir" in each.news]
    first = min(ranks, key=lambda each: each.gone_at or float("inf"), default=None)
    if first and first.pid != child.pid and any(when < (first.gone_at or float("inf")) for when in left):
        first = None
    return next((each for each in reversed(dead) if each.seen.location), first)


def _owner(victim: Member, members: Members) -> Member:
    """A DataLoader worker has no record, so its rank's takes the entry."""
    parents = [each for each in members.all if each.pid == victim.news["parent"] and "log_dir" in each.news]
    return parents[0] if parents and "log_dir" not in victim.news else victim


def _find_record(member: Member) -> AnyPath | None:
    """The newest that this process has started."""
    if "log_dir" not in member.news:
        return None
    log_dir, pattern = locate(member.news["log_dir"]), f"rank*/{record.FILE_NAME}"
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
    return newest if began >= member.started - 1 else None  # a container gives each attempt the same pid


def _start_record(member: Member, settings: Settings) -> AnyPath:
    news = member.news
    rank, ranks = (int(text) if text and text.isdigit() else 0 for text in news["launched_as"])
    rank, ranks = news.get("rank", rank), news.get("ranks", max(ranks, rank + 1))
    log_dir = locate(news.get("log_dir") or settings.log_dir or settings.default_log_dir)
    start = {"type": "start", "time": round(member.started, 3), "format": record.FORMAT}
    start.update(run=Path(settings.default_log_dir).name, rank=rank, ranks=ranks)
    start.update(host=socket.gethostname(), pid=member.pid)
    return rank_files(log_dir, start).open() / record.FILE_NAME
