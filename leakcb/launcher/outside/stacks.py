"""Finds the line that a process is running."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import signal
import sys
import time
from pathlib import Path

from leakcb.launcher.outside.members import Member, Members
from leakcb.launcher.settings import ASK_STACKS, dump_path
from leakcb.model.findings import Location
from leakcb.model.secrets import statement
from leakcb.support import threads, user_code

Stack = list[tuple[str, int]]

# A process that has not answered in this time is in a statement that holds the GIL, and is asked by a signal instead.
_ANSWER_SECONDS = 0.05
_DUMP_SECONDS, _POLL_SECONDS = 0.5, 0.005
# A process that cannot answer is not sent more questions than this.
_MAX_UNANSWERED = 2
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_WAITS = ("threading.py", "selectors.py", "queue.py", "connection.py")


def running_line(members: Members, member: Member) -> Location | None:
    member.state["stacks"] = None
    if member.unanswered < _MAX_UNANSWERED:
        member.ask(ASK_STACKS)
    deadline = time.monotonic() + _DUMP_SECONDS
    while member.unanswered and member.gone_at is None and time.monotonic() < deadline:
        members.listen(_POLL_SECONDS)
        # A thread that is ready to run waits for a core, not for the GIL, and the frames may be changing.
        thread = member.state.get("thread")
        silent = member.unanswered and member.gone_at is None and time.monotonic() > member.asked_at + _ANSWER_SECONDS
        if silent and thread and not threads.is_runnable(member.pid, thread):
            member.state["stacks"] = _dump(members.scratch, member.pid, thread)
            break
    return _choose(member.pid, member.state["stacks"] or [])


def _dump(scratch: str, pid: int, thread: int) -> list[Stack]:
    """Have faulthandler write the stacks, which it can do without the GIL, and read them once the file is whole."""
    path = Path(dump_path(scratch, pid))
    text = ""
    with contextlib.suppress(OSError):
        os.truncate(path, 0)
        # Linux delivers the signal to the thread that is named, so none of the script's threads is interrupted.
        os.kill(thread if sys.platform == "linux" else pid, signal.SIGURG)
        deadline = time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(2 * _POLL_SECONDS)
            before, text = text, path.read_text(errors="replace")
            if text and text == before and not threads.is_runnable(pid, thread):
                break
    return [[(_unescape(file), int(line)) for file, line in _FRAME.findall(part)] for part in text.split("\n\n")]


def _choose(pid: int, stacks: list[Stack]) -> Location | None:
    """The innermost line of the user's, on the main thread unless that is asleep and another has work."""
    *others, main = stacks or [[]]
    busy = [stack for stack in others if stack and os.path.basename(stack[0][0]) not in _WAITS]
    ranked = [*busy, main] if _waits(pid, main) else [main, *busy]
    lines = [line for stack in ranked for line in stack if user_code.is_user_file(line[0])]
    lines += [line for line in main if not user_code.is_own_file(line[0]) and not line[0].startswith("<")]
    if not lines:
        return None
    file, line = lines[0]
    return Location(file, line, statement(linecache.getline(file, line)))


def _waits(pid: int, main: Stack) -> bool:
    # A thread that waits for the GIL is ready to run every few milliseconds, so its state alone says little.
    if not main or os.path.basename(main[0][0]) in _WAITS:
        return True
    return "sleep(" in linecache.getline(*main[0]) and not threads.is_runnable(pid, pid)


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 0], 16)), text)
