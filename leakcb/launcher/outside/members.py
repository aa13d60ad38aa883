"""The job's Python processes, each of which connects to the launcher as it starts."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from leakcb.launcher.settings import ASK_VERDICT, SOCKET_NAME, dump_path
from leakcb.model.findings import Location

_READ_BYTES = 1 << 16
# SIGTERM waits this long for a service to begin its final verdict, and this long in all for one that has begun.
_BEGIN_SECONDS, _VERDICT_SECONDS = 0.25, 2.0
_POLL_SECONDS = 0.01


class MemoryUse(NamedTuple):
    """The job's host memory, in bytes, and the line that one process was on if that was near the limit."""

    used: int = 0
    limit: int = 0
    location: Location | None = None


class MemberMemory(NamedTuple):
    """One process's own resident bytes, and its address space."""

    own: int
    address_space: int


@dataclass(eq=False)
class Member:
    """One Python process of the job, and the launcher's connection to it."""

    connection: socket.socket
    started: float = field(default_factory=time.time)
    state: dict[str, Any] = field(default_factory=dict)
    """The latest value of each field that the process has sent."""
    unanswered: int = 0
    asked_at: float = 0.0
    gone_at: float | None = None
    last_use: MemoryUse = field(default_factory=MemoryUse)
    inherited: int | None = None
    unread: bytes = b""

    @property
    def pid(self) -> int:
        return int(self.state.get("pid", 0))

    def ask(self, question: bytes) -> None:
        if not self.unanswered:
            self.asked_at = time.monotonic()
        self.unanswered += 1
        with contextlib.suppress(OSError):
            self.connection.send(question)

    @property
    def has_left(self) -> bool:
        """Whether it ended in order, and was not killed."""
        return bool(self.state.get("left"))

    @property
    def has_record(self) -> bool:
        return "log_dir" in self.state

    def read_memory(self) -> MemberMemory | None:
        """None once it is dead."""
        try:
            info = psutil.Process(self.pid).memory_info()
        except (OSError, psutil.Error):
            return None
        if not info.rss:
            return None
        private = info.rss - getattr(info, "shared", 0)
        if self.inherited is None:  # The pages that a fork starts with are its parent's.
            self.inherited = private if self.state["forked"] else 0
        return MemberMemory(max(0, private - self.inherited), info.vms)


class Members:
    """Accepts the connections of the job's processes on a socket in the folder `scratch`, and reads their messages."""

    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        self.all: list[Member] = []
        self._hung_up = False
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(os.path.join(scratch, SOCKET_NAME))
        self._server.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)

    def __enter__(self) -> Members:
        return self

    def __exit__(self, *_: object) -> None:
        self.hang_up()

    def hang_up(self) -> None:
        """Close every connection, so that no process waits for a launcher that has stopped listening."""
        self._selector.close()
        for connection in (self._server, *(member.connection for member in self.all)):
            connection.close()
        self._hung_up = True

    def await_verdict(self, pid: int) -> None:
        """Let a service give its final verdict on a thread. One whose call holds the GIL cannot, and goes without."""
        member = next((each for each in self.alive() if each.pid == pid and each.state.get("serving")), None)
        if member is None or self._hung_up:
            return
        start = time.monotonic()
        member.ask(ASK_VERDICT)
        while member.unanswered and member.gone_at is None:
            patience = _VERDICT_SECONDS if member.state.get("concluding") else _BEGIN_SECONDS
            if time.monotonic() > start + patience:
                return
            self.listen(_POLL_SECONDS)

    def alive(self) -> list[Member]:
        return [member for member in self.all if member.pid and member.gone_at is None]

    def listen(self, seconds: float) -> bool:
        """Wait at most this long for a message or a connection, and return whether one came."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if key.data is None:
                member = Member(self._server.accept()[0])
                self.all.append(member)
                member.connection.setblocking(False)
                self._selector.register(member.connection, selectors.EVENT_READ, member)
            else:
                self._read(key.data)
        return bool(ready)

    def _read(self, member: Member) -> None:
        try:
            data = member.connection.recv(_READ_BYTES)
        except OSError:
            data = b""
        *lines, member.unread = (member.unread + data).split(b"\n")
        for message in map(json.loads, lines):
            member.unanswered -= message.pop("answer", False)
            member.state.update(message)
        if data:
            return
        self._selector.unregister(member.connection)
        member.connection.close()
        member.gone_at = time.monotonic()
        # Each epoch may bring new workers, so a process that ended normally without being watched is forgotten.
        if member.has_left and not member.state.get("watched"):
            self.all.remove(member)
            with contextlib.suppress(OSError):
                os.unlink(dump_path(self.scratch, member.pid))
