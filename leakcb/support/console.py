"""Messages go through the `leakcb` logger, show without any set-up, and leave progress bars whole."""

from __future__ import annotations

import contextlib
import logging
import sys

from leakcb.model.secrets import without_credentials
from leakcb.support import signals

LOG = logging.getLogger("leakcb")
if LOG.level == logging.NOTSET:
    LOG.setLevel(logging.INFO)


def warn(message: str) -> None:
    _emit(logging.WARNING, message)


def inform(message: str) -> None:
    _emit(logging.INFO, message)


def _emit(level: int, message: str) -> None:
    if not LOG.isEnabledFor(level):
        return
    message = without_credentials(message)
    # A closed or broken terminal must not end the run.
    with signals.suppress(Exception), contextlib.ExitStack() as stack:
        # Where there is no bar, tqdm would make its lock just for this, which fixes multiprocessing's start method.
        if (tqdm := sys.modules.get("tqdm")) and getattr(tqdm.tqdm, "_instances", None):
            stack.enter_context(tqdm.tqdm.external_write_mode(file=sys.stderr))
        if LOG.hasHandlers() or logging.lastResort is None:
            LOG.log(level, "%s", message)
        else:  # Without a handler, logging would show warnings only.
            sys.stderr.write(f"{message}\n")
            sys.stderr.flush()
