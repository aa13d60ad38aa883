"""After a kill: adds what was seen from outside to the run record, and prints the verdict."""

from __future__ import annotations

import itertools
import json
import signal
import socket
import subprocess
import time
from pathlib import Path

from leakcb.integrations.launcher.outside.members import Member, Members
from leakcb.integrations.launcher.settings import Settings
from leakcb.reporting import console, record, writer
from leakcb.sizes import format_bytes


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
    from leakcb.reporting.reading import RecordError, read_run
    from leakcb.reporting.summary import summary

    try:
        path = _find_record(owner) or _start_record(owner, settings)
        torn = not path.read_bytes().endswith(b"\n")
        writer.append(path, b"\n" * torn + json.dumps(entry).encode() + b"\n")
        console.warn(summary(read_run(path.parent.parent).latest()))
    except (OSError, RecordError) as error:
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


def _find_record(member: Member) -> Path | None:
    """The newest that this process has started."""
    found = []
    for path in Path(member.news["log_dir"]).glob(f"rank*/{record.FILE_NAME}") if "log_dir" in member.news else ():
        try:
            with path.open("rb") as file:
                start = json.loads(file.readline())
            if (start["pid"], start["host"]) == (member.pid, socket.gethostname()):
                found.append((start["time"], path))
        except (OSError, ValueError, KeyError, TypeError):
            continue
    began, newest = max(found, default=(0.0, None))
    return newest if began >= member.started - 1 else None  # a container gives each attempt the same pid


def _start_record(member: Member, settings: Settings) -> Path:
    news = member.news
    rank, ranks = (int(text) if text and text.isdigit() else 0 for text in news["launched_as"])
    rank, ranks = news.get("rank", rank), news.get("ranks", max(ranks, rank + 1))
    log_dir = Path(news.get("log_dir") or settings.log_dir or settings.default_log_dir)
    log_dir.mkdir(parents=True, exist_ok=True)
    names = ((n, log_dir / (f"rank{rank}" + f"-attempt{n}" * (n > 1))) for n in itertools.count(1))
    attempt, folder = next(pair for pair in names if not pair[1].exists())
    folder.mkdir()
    start = {"type": "start", "time": round(member.started, 3), "format": record.FORMAT, "attempt": attempt}
    start.update(run=Path(settings.default_log_dir).name, rank=rank, ranks=ranks)
    record.add(folder / record.FILE_NAME, [{**start, "host": socket.gethostname(), "pid": member.pid}])
    return folder / record.FILE_NAME
