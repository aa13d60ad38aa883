"""Reads the job's host memory from outside, where no long statement can delay the reading."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable

from leakcb.launcher.outside import stacks
from leakcb.launcher.outside.members import Member, MemberMemory, Members, MemoryUse
from leakcb.launcher.settings import ASK_STATE
from leakcb.model.findings import Location
from leakcb.model.sizes import GIB, format_bytes
from leakcb.policy.schema import Policy
from leakcb.probes.limits import host_room
from leakcb.support import console
from leakcb.support.internal_errors import InternalErrors

# Above these shares of the limit, the running line is noted, a warning is printed, and even a save is cut short.
_NOTE_LINE_AT, _WARN_AT, _KILL_WHILE_SAVING_AT = 0.7, 0.9, 1.5
# Memory must rise by these factors before the running line is noted again, or another warning is printed.
_RISE_TO_NOTE, _RISE_TO_WARN = 1.02, 1.25
_MAX_WARNINGS = 3
# Readings are spaced so that memory filling at this rate cannot reach the limit between two of them.
_BYTES_PER_SECOND = 20 * GIB
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 0.2
# Each process is asked for its step this often.
_STATE_SECONDS = 0.5
# A noted line is forgotten after `_FRESH_SECONDS`, so it is renewed a little earlier.
_FRESH_SECONDS, _RENEW_SECONDS = 5.0, 4.0
# A process with this file on its stack is saving a checkpoint, even if it holds the GIL and cannot say so.
_SAVING_FILE = os.path.join("leakcb", "engine", "saving.py")


class JobWatcher:
    """Follows the job's host memory, notes the running line near the limit, and warns or kills as the policy says."""

    def __init__(self, policy: Policy, members: Members, child: subprocess.Popen[bytes]) -> None:
        self._members = members
        self._child = child
        self._given = policy.memory_limit.get("host")
        actions = {action.name for action in policy.actions["oom_soon"] if not action.function}
        self._warns = "warn" in actions
        self._aborts = "abort" in actions
        self.stopped = False
        self._lows: dict[Member, int] = {}
        """The least that each process has used since the last line was taken."""
        self._taken_at = self._taken_share = self._warned_share = 0.0
        self._warned: set[Location | None] = set()

    def watch(self, between_readings: Callable[[], None]) -> None:
        """Return once the script has ended."""
        with InternalErrors().contained("watching from outside"):
            while self._child.poll() is None:
                self._members.listen(self._check())
                between_readings()
            while self._members.listen(_SHORTEST_SECONDS if self._members.alive() else 0):
                pass
        self._members.hang_up()
        while self._child.poll() is None:
            time.sleep(_LONGEST_SECONDS)
            between_readings()

    def _check(self) -> float:
        """Take one reading and act on it. Return the seconds until the next one."""
        now = time.monotonic()
        readings = {member: reading for member in self._members.alive() if (reading := member.read_memory())}
        if not readings:
            return _SHORTEST_SECONDS
        used, limit = self._use(readings)
        share = used / max(1, limit)
        levels = {member: reading.own for member, reading in readings.items()}
        self._lows = {member: min(level, self._lows.get(member, level)) for member, level in levels.items()}
        for member in readings:
            stale = share < _NOTE_LINE_AT or now > self._taken_at + _FRESH_SECONDS
            member.last_use = MemoryUse(used, limit, None if stale else member.last_use.location)
            if not member.unanswered and now > member.asked_at + _STATE_SECONDS:
                member.ask(ASK_STATE)
        over = self._aborts and self._given == limit and not self.stopped and _must_kill(readings, share)
        if share < _NOTE_LINE_AT:
            self._lows = levels
        elif over or self._wants_line(share, now):
            rising = max(levels, key=lambda each: (levels[each] - self._lows[each], levels[each]))
            self._take_line(rising, share)
            self._lows = levels
            # Its stack has just been read, and may show that it is saving.
            if over and _must_kill([rising], share):
                self._stop()
        return min(_LONGEST_SECONDS, max(_SHORTEST_SECONDS, (limit - used) / _BYTES_PER_SECOND))

    def _use(self, readings: dict[Member, MemberMemory]) -> tuple[int, int]:
        """What the job uses and the most that it can, under the limit that is nearest."""
        used = sum(reading.own for reading in readings.values())
        limits = [used + host_room().free, *filter(None, [self._given])]
        if sys.platform == "linux":
            import resource

            for member, reading in readings.items():
                with contextlib.suppress(OSError):
                    most, _ = resource.prlimit(member.pid, resource.RLIMIT_AS)
                    if most > 0:
                        limits.append(used + max(0, most - reading.address_space))
        return used, min(limits)

    def _wants_line(self, share: float, now: float) -> bool:
        """The line is noted only at a new height or after a while, so a run near its limit pays almost nothing."""
        return share >= self._taken_share * _RISE_TO_NOTE or now > self._taken_at + _RENEW_SECONDS

    def _take_line(self, rising: Member, share: float) -> None:
        location = stacks.running_line(self._members, rising) or rising.last_use.location
        for member in self._members.alive():
            member.last_use = member.last_use._replace(location=None)
        rising.last_use = use = rising.last_use._replace(location=location)
        self._taken_at = time.monotonic()
        self._taken_share = share
        # Warn once on the way up, and again only for another line that takes much more.
        is_new = location not in self._warned and share >= max(_WARN_AT, _RISE_TO_WARN * self._warned_share)
        if self._warns and is_new and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(location)
            self._warned_share = share
            text = f"leakcb: host memory is at {format_bytes(use.used)}, {share:.0%} of {format_bytes(use.limit)}"
            console.warn(f"{text}\n  {'Running':8} {location}" if location else text)

    def _stop(self) -> None:
        """Kill the job, since no gentler signal interrupts a statement that holds the GIL."""
        self.stopped = True
        for member in self._members.alive():
            with contextlib.suppress(OSError):
                os.kill(member.pid, signal.SIGKILL)
        self._child.kill()


def _must_kill(members: Iterable[Member], share: float) -> bool:
    """`share` is that of the limit which is in use."""
    if share >= _KILL_WHILE_SAVING_AT:
        return True
    return share >= 1 and not any(map(_is_saving, members))


def _is_saving(member: Member) -> bool:
    """Whether the process is already stopping itself, in which case a kill would cost its checkpoint."""
    files = (file for stack in member.state.get("stacks") or () for file, _ in stack)
    return bool(member.state.get("saving")) or any(file.endswith(_SAVING_FILE) for file in files)
