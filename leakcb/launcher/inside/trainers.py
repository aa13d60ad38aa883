"""Gives a Trainer its callback as it starts to run, when all of the script's own callbacks are known."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from leakcb.integrations.monitor import LeakMonitor
from leakcb.integrations.transformers import TransformersHooks
from leakcb.launcher.inside.watch import Watch


class _TransformersCallback(TransformersHooks):
    """`LeakCallback` would import Lightning, which takes seconds."""

    def __init__(self, monitor: LeakMonitor) -> None:
        self.monitor = monitor

    def on_train_end(self, *_: Any, **__: Any) -> None:
        driver, self._driver = self._driver, None
        if driver:
            driver.saved()
        self.monitor.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_driver": None}


def install(watch: Watch, module: ModuleType) -> None:
    if module.__name__.startswith("transformers"):
        for name in ("on_train_begin", "on_prediction_step"):  # no event marks the start of an evaluation
            _before(module.CallbackHandler, name, lambda handler: _add(watch, handler, _TransformersCallback))
    else:
        _before(module._CallbackConnector, "_attach_model_callbacks", lambda it: _add(watch, it.trainer, _lightning))


def _before(owner: type, name: str, hook: Callable[[Any], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook(self)
        return original(self, *args, **kwargs)

    setattr(owner, name, hooked)


def _add(watch: Watch, owner: Any, make: Callable[[LeakMonitor], Any]) -> None:
    watch.has_steps = True
    with watch.faults.contained("attaching to the Trainer"), watch.stepping:
        # A copy of ours, in a process that Lightning has forked or spawned, is replaced.
        theirs = [each for each in owner.callbacks if "_from_launcher" not in getattr(each, "__dict__", ())]
        doubled = any(isinstance(each, TransformersHooks) for each in theirs)
        monitor = None if doubled else watch.monitor()
        if monitor is None:
            owner.callbacks[:] = theirs
        elif not any(isinstance(each, TransformersHooks) and each.monitor is monitor for each in owner.callbacks):
            callback = make(monitor)
            callback._from_launcher = True
            owner.callbacks[:] = [*theirs, callback]


def _lightning(monitor: LeakMonitor) -> Any:
    from leakcb.integrations.callback import LeakCallback

    callback = LeakCallback.__new__(LeakCallback)
    callback.monitor = monitor
    return callback
