"""Hooks into each framework once the script has imported it, and never imports one itself."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType

from leakcb.engine import excepthook
from leakcb.launcher.inside.link import LauncherConnection
from leakcb.launcher.inside.process import Process
from leakcb.launcher.settings import TRAINER_MODULES, Settings
from leakcb.support import frames, switches
from leakcb.support.after_import import after_import
from leakcb.support.oom_errors import comes_from_lack_of_memory

_LEADER = "LEAKCB_RUN_LEADER"


def start() -> None:
    if switches.is_disabled():
        return
    settings = Settings.inherited()
    # Only the job's first Python and the first of each rank are sampled by time. The processes that they start
    # inherit the variable, and so know that they are not the first.
    rank = f"{settings.scratch} {os.environ.get('LOCAL_RANK')}"
    is_first = os.environ.get(_LEADER) != rank
    os.environ[_LEADER] = rank
    process = Process(settings)

    def loops(_: ModuleType) -> None:
        from leakcb.launcher.inside import loops

        loops.Loops(process).install()
        start_timer()

    def start_timer() -> None:
        from leakcb.launcher.inside import step_timer

        if is_first:
            step_timer.StepTimer(process).start()

    def workers(module: ModuleType) -> None:
        os.register_at_fork(after_in_child=functools.partial(_attach, process, worker, module))

    def worker(arbiter: ModuleType) -> None:
        """gunicorn forks a worker by itself. With --preload that has torch already, but none of leakcb's threads."""
        if frames.running_modules()[-1:] == [arbiter.__name__]:
            process.link.open_after_fork()
            if "torch" in sys.modules:
                start_timer()

    def trainers(module: ModuleType) -> None:
        from leakcb.launcher.inside import trainers

        trainers.install(process, module)

    def requests(module: ModuleType) -> None:
        from leakcb.launcher.inside import requests

        requests.install(process, module)

    def forks(module: ModuleType) -> None:
        # Not after every fork: most go on to run another program.
        module.register_after_fork(process.link, LauncherConnection.open_after_fork)

    def jobs(module: ModuleType) -> None:
        # Hydra catches a job's error and stores it, so no hook of the interpreter's would hear of it.
        result = module.JobReturn.return_value

        def store(job: object, value: object) -> None:
            if isinstance(value, Exception) and comes_from_lack_of_memory(value):
                excepthook.notify(value)
            result.fset(job, value)

        module.JobReturn.return_value = result.setter(store)

    hooks = {
        "hydra.core.utils": jobs,
        "torch": loops,
        "multiprocessing.util": forks,
        "uvicorn.server": requests,
        "gunicorn.arbiter": workers,
        **dict.fromkeys(TRAINER_MODULES, trainers),
    }
    for name, hook in hooks.items():
        after_import(name, functools.partial(_attach, process, hook))


def _attach(process: Process, hook: Callable[[ModuleType], None], module: ModuleType) -> None:
    with process.errors.contained(f"attaching to {module.__name__}"):
        hook(module)
