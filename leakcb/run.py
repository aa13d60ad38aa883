"""What one monitor keeps from stage to stage in one process."""

from __future__ import annotations

import os
import time
from pathlib import Path

from leakcb.diagnosis.rounds import Rounds
from leakcb.distributed import Channel
from leakcb.driver import Driver
from leakcb.faults import Faults
from leakcb.ledger import Ledger
from leakcb.policy.actions import Actions
from leakcb.policy.schema import Policy
from leakcb.probes.sampler import Sampler
from leakcb.reporting.journal import Journal
from leakcb.schedule import Rations


class Run:
    def __init__(self, policy: Policy, driver: Driver, faults: Faults) -> None:
        self.policy, self.faults = policy, faults
        self.pid = os.getpid()
        self.rank, self.ranks = driver.ranks()
        self.sampler = Sampler(policy.memory_limit, faults)
        self.ledger = Ledger(self.rank)
        self.rations = Rations()
        self.rounds = Rounds(policy.ignore)
        self.policy_snapshots = any(each.name == "snapshot" for group in policy.actions.values() for each in group)
        self.axis = 0
        """Where the last stage's curves ended."""
        self.neighbours_rate = 0.0
        """The growth per step of the other ranks on this host."""
        self.oom_explained_at = float("-inf")

    def open_folder(self, log_dir: Path | None, driver: Driver, channel: Channel | None) -> None:
        """At the first stage, and whenever the step axis starts again."""
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        default = str(log_dir or driver.default_log_dir(name).absolute())
        if channel:
            name, default = channel.rank_zeros([name, default])
        self.log_dir, self.axis = log_dir or Path(default), 0
        self.journal = Journal(self.log_dir, name, self.rank, self.ranks, self.faults)
        self.actions = Actions(self.policy, self.journal, self.sampler, self.faults)
