"""Hooks into each framework once the script has imported it, and never imports one itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from leakcb.launcher.inside.link import Link
from leakcb.launcher.inside.watch import Watch
from leakcb.launcher.settings import Settings
from leakcb.support import switches

_LEADER = "LEAKCB_RUN_LEADER"


def start() -> None:
    if switches.is_disabled():
        return
    settings = Settings.inherited()
    # The job's first Python leads, and so does the first of each rank. What those start are their assistants.
    role = f"{settings.scratch} {os.environ.get('LOCAL_RANK')}"
    leads, os.environ[_LEADER] = os.environ.get(_LEADER) != role, role
    watch = Watch(settings)

    def loops(_: ModuleType) -> None:
        from leakcb.launcher.inside import clock, loops

        loops.Loops(watch).install()
        if leads:
            clock.Clock(watch).start()

    def trainers(module: ModuleType) -> None:
        from leakcb.launcher.inside import trainers

        trainers.install(watch, module)

    def forks(module: ModuleType) -> None:
        # Not after every fork: most go on to run another program.
        module.register_after_fork(watch.link, Link.open_after_fork)

    hooks = {
        "torch": loops,
        "multiprocessing.util": forks,
        "lightning.pytorch.trainer.connectors.callback_connector": trainers,
        "pytorch_lightning.trainer.connectors.callback_connector": trainers,
        "transformers.trainer_callback": trainers,
    }
    sys.meta_path.insert(0, _AfterImport(hooks, watch))


class _AfterImport:
    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]], watch: Watch) -> None:
        self._hooks, self._watch = hooks, watch
        self._finding: set[str] = set()
        for name in [name for name in hooks if name in sys.modules]:
            self._run(sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hooks or name in self._finding:
            return None
        self._finding.add(name)  # another finder may ask all the rest too
        try:
            specs = (each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
        if execute := getattr(loader, "exec_module", None):

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._run(module)

            loader.exec_module = exec_module
        return spec

    def _run(self, module: ModuleType) -> None:
        if hook := self._hooks.pop(module.__name__, None):
            with self._watch.faults.contained(f"attaching to {module.__name__}"):
                hook(module)
