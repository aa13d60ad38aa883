"""What outlasts each stage of one engine in one process."""

from __future__ import annotations

import os
import time
from pathlib import Path

from leakcb.cluster.channel import Channel
from leakcb.engine.finding_tracker import FindingTracker
from leakcb.engine.loop import Loop
from leakcb.model import folders
from leakcb.policy.runner import ActionRunner
from leakcb.policy.schema import Policy
from leakcb.probes.sampler import Sampler
from leakcb.record.journal import Journal
from leakcb.support.clock import Clock
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.time_budget import Budgets


class Run:
    """The policy, the budgets, the findings and the files. With `writes` false there are no files."""

    journal: Journal
    actions: ActionRunner

    def __init__(
        self,
        policy: Policy,
        log_dir: folders.AnyPath | None,
        loop: Loop,
        clock: Clock,
        errors: InternalErrors,
        *,
        writes: bool,
    ) -> None:
        self.policy = policy
        self.clock = clock
        self.errors = errors
        self.writes = writes
        self._chosen_dir = log_dir
        self.rank, self.ranks = loop.ranks()
        self.budgets = Budgets(clock)
        self.sampler = Sampler(policy.memory_limit, self.budgets, errors)
        self.tracker = FindingTracker(self.rank)
        self.unexplained: dict[str, float] = {}
        """By memory, the bytes of growth that the last stage has left unexplained."""
        self._opened = False
        self._owner = loop.owner

    def open_journal(self, loop: Loop, channel: Channel | None) -> None:
        """A new one is due at the first stage, when the step axis starts again, and for each Trainer's own folder."""
        moved = self._chosen_dir is None and loop.owner is not None and loop.owner is not self._owner
        axis = loop.axis()
        if self._opened and not moved and (axis is None or axis >= self.journal.step):
            return
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        if channel:
            name = channel.first("run", name) or name
        log_dir = self._chosen_dir or self._usable(loop.default_log_dir(name), name)
        if channel and not self._chosen_dir:
            shared = channel.first("folder", str(log_dir) if loop.knows_log_dir() else None)
            log_dir = self._usable(shared, name) if shared else log_dir
        # TensorBoard takes each folder for a run, and the memory of a single process belongs beside its loss.
        theirs = loop.tensorboard_dir() if self.ranks == 1 else None
        joins = theirs is not None and Path(theirs).absolute() == log_dir
        self.journal = Journal(
            log_dir, name, self.rank, self.ranks, self.clock, self.errors, writes=self.writes, joins_run=joins
        )
        self.actions = ActionRunner(self.policy, self.journal, self.sampler, self.clock, self.errors)
        self._opened = True
        self._owner = loop.owner

    def _usable(self, folder: str | Path, name: str) -> folders.AnyPath:
        """TensorBoard can write to some URLs that fsspec has no driver for, and those must not stop the watching."""
        try:
            return folders.absolute(folder)
        except ValueError as error:
            local = Path("leakcb_logs", name).absolute()
            self.errors.warn_once("log folder", f"the files go to {local}, since {error}")
            return local
