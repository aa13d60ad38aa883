"""What one monitor keeps from stage to stage in one process."""

from __future__ import annotations

import os
import time
from pathlib import Path

from leakcb.cluster.channel import Channel
from leakcb.diagnosis.between_runs import BetweenRuns
from leakcb.engine.finding_tracker import FindingTracker
from leakcb.engine.loop import Driver
from leakcb.engine.schedule import Rations
from leakcb.model import folders
from leakcb.model.findings import prefix
from leakcb.policy.actions import Actions
from leakcb.policy.schema import Policy
from leakcb.probes.sampler import Sampler
from leakcb.record.journal import Journal
from leakcb.support.internal_errors import InternalErrors


class Run:
    """The policy, the findings and the files, which outlast each stage."""

    def __init__(self, policy: Policy, log_dir: folders.AnyPath | None, driver: Driver, faults: InternalErrors) -> None:
        self.policy, self.faults, self._chosen_dir = policy, faults, log_dir
        self.pid = os.getpid()
        self.rank, self.ranks = driver.ranks()
        faults.prefix = prefix(self.rank, self.ranks)
        self.sampler = Sampler(policy.memory_limit, faults)
        self.ledger = FindingTracker(self.rank)
        self.rations = Rations()
        self.rounds = BetweenRuns(policy.ignore)
        self.policy_snapshots = any(each.name == "snapshot" for group in policy.actions.values() for each in group)
        self._opened = False
        self._owner = driver.owner
        self.axis = 0
        """Where the last stage's curves ended."""
        self.neighbours_rate = 0.0
        """The growth per step of the other ranks on this host."""

    def open_folder(self, driver: Driver, channel: Channel | None) -> None:
        """At the first stage, when the step axis starts again, and for each Trainer that has a folder of its own."""
        moved = self._chosen_dir is None and driver.owner is not None and driver.owner is not self._owner
        if not self._opened or moved or not driver.continues(self.axis):
            self._open(driver, channel)
        driver.journal = self.journal

    def _open(self, driver: Driver, channel: Channel | None) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        name = (channel and channel.first("run", name)) or name
        self.log_dir = self._chosen_dir or self._usable(driver.default_log_dir(name), name)
        if channel and not self._chosen_dir:
            shared = channel.first("folder", str(self.log_dir) if driver.knows_log_dir() else None)
            self.log_dir = self._usable(shared, name) if shared else self.log_dir
        self.journal = Journal(self.log_dir, name, self.rank, self.ranks, self.faults)
        self.actions = Actions(self.policy, self.journal, self.sampler, self.faults)
        self._opened, self._owner, self.axis = True, driver.owner, 0

    def _usable(self, folder: str | Path, name: str) -> folders.AnyPath:
        """TensorBoard can write to some URLs that fsspec has no driver for, and those must not stop the watching."""
        try:
            return folders.absolute(folder)
        except ValueError as error:
            local = Path("leakcb_logs", name).absolute()
            self.faults.report("log folder", f"the files go to {local}, since {error}")
            return local
