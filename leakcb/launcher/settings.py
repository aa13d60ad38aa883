"""What the launcher and the job's processes agree on."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

VARIABLE = "LEAKCB_RUN"
SOCKET_NAME = "socket"
# The launcher's questions, one byte each. Each answer is a line of JSON.
ASK_STATE, ASK_STACKS, ASK_VERDICT = b"s", b"w", b"v"
# Each Trainer is hooked once this module of its framework has been imported.
TRAINER_MODULES = (
    "lightning.pytorch.trainer.connectors.callback_connector",
    "pytorch_lightning.trainer.connectors.callback_connector",
    "transformers.trainer_callback",
)


class Settings(NamedTuple):
    policy: str
    log_dir: str | None
    default_log_dir: str
    """For plain loops: one for all ranks, whether or not they can talk to each other."""
    scratch: str
    """A private folder, for the launcher's socket and the stack dumps. Empty for a cell, which has no launcher."""

    @classmethod
    def inherited(cls) -> Settings:
        return cls(*json.loads(os.environ[VARIABLE]))


def dump_path(scratch: str, pid: int) -> str:
    return os.path.join(scratch, f"{pid}.stacks")
