"""The one monitor that the launcher adds to a process. It gives way to any that the script makes itself."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from leakcb.engine import excepthook
from leakcb.launcher.inside.link import Link
from leakcb.launcher.settings import Settings
from leakcb.support import switches
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.oom_errors import is_out_of_memory, is_out_of_shared_memory

if TYPE_CHECKING:
    from leakcb.engine.supervisor import Supervisor
    from leakcb.integrations.monitor import LeakMonitor


class Watch:
    _monitor: LeakMonitor | None
    _latest: Supervisor | None
    """The latest stage of any monitor, the script's own included."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.faults = InternalErrors()
        self.off = False
        self.has_steps = False
        """Whether anything better than the clock has been found."""
        self._making = False
        self._forget()
        self.link = Link(settings.scratch, self._state)
        switches.observers.append(self._hear)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._forget)

    def monitor(self) -> LeakMonitor | None:
        """Made at the first need, as most processes of a job have none."""
        if self._monitor is None and not self.off and not self._making:
            self._making = True
            with self.faults.contained("starting"):
                self._monitor = self._make()
            self._making, self.off = False, self._monitor is None
        return None if self.off else self._monitor

    def listen(self) -> None:
        """For an out-of-memory error that comes before the first step."""
        excepthook.listen(self)

    def _is_watching(self) -> bool:
        return False

    def _fail(self, error: BaseException) -> None:
        oom = is_out_of_memory(error) or is_out_of_shared_memory(error)
        if self._monitor is None and oom and (monitor := self.monitor()):
            monitor._fail(error)

    def _make(self) -> LeakMonitor:
        from multiprocessing.util import Finalize

        from leakcb.integrations.monitor import LeakMonitor
        from leakcb.launcher.inside.driver import LoopDriver

        monitor = LeakMonitor(self._settings.policy, log_dir=self._settings.log_dir)
        monitor._loop = LoopDriver(self._settings.default_log_dir)
        monitor._standby = ("loop", monitor._loop)
        atexit.register(self._close)
        Finalize(None, self._close, exitpriority=100)  # for a forked process
        return monitor

    def _forget(self) -> None:
        self.stepping = threading.RLock()
        """Steps may come from several threads."""
        self._monitor = self._latest = None
        self._ours = self._aborted = False

    def _close(self) -> None:
        self.off = True
        if self._monitor is not None:
            with self.stepping:
                self._monitor.close()
                self._monitor._disabled = True

    def _hear(self, monitor: LeakMonitor) -> None:
        if self._making:
            return
        if monitor is not self._monitor:
            self._close()
        if monitor._supervisor is not None:
            self._aborted = self._state().get("aborted", False)
            self._latest, self._ours = monitor._supervisor, monitor is self._monitor
        self.link.tell(watched=True)

    def _state(self) -> dict[str, Any]:
        """Runs on the link's thread too, so it only reads."""
        if (latest := self._latest) is None:
            return {}
        run, stopping = latest.run, latest._halting._stopping
        return {
            "log_dir": str(run.log_dir),
            "rank": run.rank,
            "ranks": run.ranks,
            "step": latest.stage.at.axis,
            "saving": stopping or latest._halting.pending,
            "aborted": self._aborted or (stopping and self._ours),
        }
