"""Watches one notebook cell with the launcher's hooks, and takes them off again."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from leakcb.engine import excepthook
from leakcb.launcher.inside import loops, trainers
from leakcb.launcher.inside.process import Process
from leakcb.launcher.settings import TRAINER_MODULES, Settings
from leakcb.policy.loading import load_policy
from leakcb.support import switches
from leakcb.support.after_import import after_import


@contextlib.contextmanager
def watching(policy: str) -> Iterator[None]:
    load_policy(policy)  # A bad one is refused before the cell runs.
    process = Process(Settings(policy, None, "", ""))
    process.off = switches.is_disabled() or len(switches.observers) > 1  # `leakcb run` may be watching already.
    with contextlib.ExitStack() as undo:

        def hook_trainer(name: str) -> None:
            if not process.off:
                undo.callback(trainers.install(process, sys.modules[name]))

        undo.callback(excepthook.forget, process)
        undo.callback(process.close)
        undo.callback(loops.Loops(process).install())
        for name in TRAINER_MODULES:
            after_import(name, lambda module: hook_trainer(module.__name__))
        try:
            yield
        except BaseException as error:
            excepthook.notify(error)
            raise
