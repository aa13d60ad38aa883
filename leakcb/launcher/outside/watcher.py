"""Reads the job's host memory from outside, where no long statement can keep it from looking."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from leakcb.launcher.outside import stacks
from leakcb.launcher.outside.members import Member, Members, Sighting
from leakcb.launcher.settings import ASK_STATE
from leakcb.model.findings import Location
from leakcb.model.sizes import GIB, format_bytes
from leakcb.policy.schema import Policy
from leakcb.probes.limits import host_room
from leakcb.support import console
from leakcb.support.internal_errors import InternalErrors

# Shares of the limit.
_NEAR, _CLOSE, _WHILE_SAVING = 0.7, 0.9, 1.5
_LEAST_RISE = 0.02
# Looks are spaced so that memory filling at this rate cannot reach the limit between two.
_BYTES_PER_SECOND = 20 * GIB
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 0.2
_STATE_SECONDS = 0.5
_FRESH_SECONDS = 5.0
_MOST_WARNINGS = 3
_HALTING = os.path.join("leakcb", "halting.py")


class Watcher:
    def __init__(self, policy: Policy, members: Members, child: subprocess.Popen[bytes]) -> None:
        self._members, self._child = members, child
        self._given = policy.memory_limit.get("host")
        actions = {action.name for action in policy.actions["oom_soon"] if not action.function}
        self._warns, self._aborts = "warn" in actions, "abort" in actions
        self.stopped = False
        self._lows: dict[Member, int] = {}
        """The least that each process has used since the last line was taken."""
        self._taken_at = self._taken_share = self._warned_share = 0.0
        self._warned: set[Location | None] = set()

    def watch(self, between_looks: Callable[[], None]) -> None:
        """Until the script has ended."""
        with InternalErrors().contained("watching from outside"):
            while self._child.poll() is None:
                self._members.listen(self._look())
                between_looks()
            while self._members.listen(0.02 if self._members.alive() else 0):
                pass
        self._members.hang_up()
        while self._child.poll() is None:
            time.sleep(_LONGEST_SECONDS)
            between_looks()

    def _look(self) -> float:
        """Return the seconds until the next look."""
        now = time.monotonic()
        readings = {member: reading for member in self._members.alive() if (reading := member.read_memory())}
        if not readings:
            return _SHORTEST_SECONDS
        used, limit = self._use(readings)
        share = used / max(1, limit)
        self._lows = {member: min(own, self._lows.get(member, own)) for member, (own, _) in readings.items()}
        for member in readings:
            stale = share < _NEAR or now > self._taken_at + _FRESH_SECONDS
            member.seen = Sighting(used, limit, None if stale else member.seen.location)
            if not member.unanswered and now > member.asked_at + _STATE_SECONDS:
                member.ask(ASK_STATE)
        over = self._aborts and self._given == limit and share >= 1 and not self.stopped
        over = over and (share >= _WHILE_SAVING or not any(map(_is_saving, readings)))
        if share < _NEAR:
            self._lows = {member: own for member, (own, _) in readings.items()}
        elif over or self._wants_line(share, now):
            culprit = max(readings, key=lambda each: (readings[each][0] - self._lows[each], readings[each][0]))
            self._take_line(culprit, share)
            self._lows = {member: own for member, (own, _) in readings.items()}
            if over and (share >= _WHILE_SAVING or not _is_saving(culprit)):
                self._stop()
        return min(_LONGEST_SECONDS, max(_SHORTEST_SECONDS, (limit - used) / _BYTES_PER_SECOND))

    def _use(self, readings: dict[Member, tuple[int, int]]) -> tuple[int, int]:
        """What the job uses and the most that it can, under the limit that is nearest."""
        used = sum(own for own, _ in readings.values())
        limits = [used + host_room().free, *filter(None, [self._given])]
        if sys.platform == "linux":
            import resource

            for member, (_, address_space) in readings.items():
                with contextlib.suppress(OSError):
                    if (most := resource.prlimit(member.pid, resource.RLIMIT_AS)[0]) > 0:
                        limits.append(used + max(0, most - address_space))
        return used, min(limits)

    def _wants_line(self, share: float, now: float) -> bool:
        """At each new height, and now and then, so that a run that stays near its limit pays almost nothing."""
        return share >= self._taken_share * (1 + _LEAST_RISE) or now > self._taken_at + _FRESH_SECONDS - 1

    def _take_line(self, culprit: Member, share: float) -> None:
        location = stacks.running_line(self._members, culprit) or culprit.seen.location
        for member in self._members.alive():
            member.seen = member.seen._replace(location=None)
        culprit.seen = seen = culprit.seen._replace(location=location)
        self._taken_at, self._taken_share = time.monotonic(), share
        # Once on the way up, and again only for another line that takes much more.
        news = location not in self._warned and share >= max(_CLOSE, 1.25 * self._warned_share)
        if self._warns and news and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(location)
            self._warned_share = share
            text = f"leakcb: host memory is at {format_bytes(seen.used)}, {share:.0%} of {format_bytes(seen.limit)}"
            console.warn(text + f"\n  {'Running':8} {location}" * bool(location))

    def _stop(self) -> None:
        """Nothing gentler reaches a statement that holds the GIL."""
        self.stopped = True
        for member in self._members.alive():
            with contextlib.suppress(OSError):
                os.kill(member.pid, signal.SIGKILL)
        self._child.kill()


def _is_saving(member: Member) -> bool:
    """Whether its monitor is stopping it already, which a kill would rob of its checkpoint."""
    files = (file for stack in member.news.get("stacks") or () for file, _ in stack)
    return bool(member.news.get("saving")) or any(file.endswith(_HALTING) for file in files)
