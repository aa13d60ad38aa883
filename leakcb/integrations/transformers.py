"""The Hugging Face Trainer's events. It calls them by name, so nothing here imports transformers."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from leakcb.diagnosis.suspects import RunLength
from leakcb.engine.loop import Driver
from leakcb.integrations.monitor import LeakMonitor
from leakcb.model.findings import LeakError
from leakcb.model.folders import AnyPath
from leakcb.support import user_code

# These integrations take what `on_log` gives them; the progress bar would print it.
_LOGGERS = ("WandbCallback", "MLflowCallback", "CometCallback", "ClearMLCallback", "TrackioCallback", "SwanLabCallback")


class TransformersDriver(Driver):
    """Reads one stage's progress from a Hugging Face Trainer, and asks it to save."""

    repeats = saves_together = True

    def __init__(self, args: Any, state: Any, control: Any, *, trains: bool) -> None:
        super().__init__()
        self.args, self.state, self.control, self.trains = args, state, control, trains
        self.owner = self._trainer = _calling_trainer()
        self.evaluated = 0
        self.eval_batches: int | None = None
        self.after_save: Callable[[], LeakError] | None = None
        self._saving = False

    def ranks(self) -> tuple[int, int]:
        return self.args.process_index, self.args.world_size

    def default_log_dir(self, run: str) -> str | Path:
        named = os.environ.get("TENSORBOARD_LOGGING_DIR") or getattr(self.args, "logging_dir", None)
        return named or Path(self.args.output_dir, "runs", run)

    def axis(self) -> int | None:
        return self.state.global_step if self.trains else None

    def seeds(self) -> Mapping[str, object]:
        trainer = self._trainer()
        return {} if trainer is None else {"model": trainer.model, "trainer": trainer}

    def plan(self, phase: str) -> RunLength:
        state = self.state
        if phase != "train":
            left = None if self.eval_batches is None else max(0, self.eval_batches - self.evaluated)
            return RunLength(self.trains, False, None if self.trains else left, None, left)
        left = max(0, state.max_steps - state.global_step)
        # `epoch` is fractional. Over a stream it runs from 0 to 1 in the whole run.
        per_epoch = state.global_step / state.epoch if state.epoch else None
        in_epoch = per_epoch and min(left, round(per_epoch * (-state.epoch % 1)))
        return RunLength(True, bool(per_epoch and state.max_steps <= per_epoch + 0.5), left, in_epoch, in_epoch)

    def log(self, scalars: dict[str, float], step: int) -> None:
        trainer = self._trainer()
        for callback in trainer.callback_handler.callbacks if trainer is not None and self.trains else ():
            if any(cls.__name__ in _LOGGERS for cls in type(callback).__mro__):
                callback.on_log(self.args, self.state, self.control, model=trainer.model, logs=dict(scalars))
            elif writer := getattr(callback, "tb_writer", None):
                # TensorBoard's `on_log` would put "train/" before each tag, and wait for the disk.
                self.draw_in_tensorboard(str(writer.get_logdir()), functools.partial(_draw, writer, scalars, step))

    def can_save(self) -> bool:
        return self.trains

    def is_resumable(self, phase: str) -> bool:
        return phase == "train"

    def save(self, log_dir: AnyPath) -> str:
        # The Trainer saves right after this step's callbacks.
        self.control.should_save = self._saving = True
        return f"saving {Path(self.args.output_dir, f'checkpoint-{self.state.global_step}')}"

    def stop(self, finish: Callable[[], LeakError]) -> None:
        if not self._saving:
            raise finish()
        self.after_save = finish
        self.control.should_evaluate &= bool(self.args.metric_for_best_model)

    def saved(self) -> None:
        self._saving = False
        finish, self.after_save = self.after_save, None
        if finish:
            raise finish()


def _draw(writer: Any, scalars: dict[str, float], step: int) -> None:
    for tag, value in scalars.items():
        writer.add_scalar(tag, value, step)


def _calling_trainer() -> Callable[[], Any]:
    """Events do not pass the Trainer, and a subclass's attributes are where leaks often are."""
    base = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    for frame in reversed(user_code.stack(sys._getframe())):
        if base and frame.f_globals.get("__name__", "").startswith("transformers.trainer"):
            for name, value in user_code.locals_of(frame):
                if name == "self" and isinstance(value, base):
                    return weakref.ref(value)
    return _no_trainer


def _no_trainer() -> None:
    return None


class TransformersHooks:
    """Passes the Hugging Face Trainer's events on to the monitor."""

    monitor: LeakMonitor
    _driver: Any = None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # No event comes before the optimizer is made, or before the first batch of `evaluate()`.
        self.monitor._standby = ("evaluate", TransformersDriver(args, state, control, trains=False))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver = TransformersDriver(args, state, control, trains=True)
        self.monitor._begin("fit", self._driver)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._driver and self._driver.after_save:  # another callback has vetoed the save
            self._driver.saved()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._driver:
            self._driver.control = control
        self.monitor.step()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.monitor.epoch_end()

    def on_prediction_step(self, args: Any, state: Any, control: Any, eval_dataloader: Any = None, **_: Any) -> None:
        driver, supervisor = self._driver, self.monitor._supervisor
        if not self.monitor._disabled and (supervisor is None or supervisor.ended or supervisor.driver is not driver):
            # No event marks the start of `evaluate()` or `predict()`.
            driver = self._driver = TransformersDriver(args, state, control, trains=False)
            self.monitor._begin("evaluate", driver)
        if driver:
            if not driver.evaluated:
                try:
                    driver.eval_batches = len(eval_dataloader)
                except TypeError:
                    driver.eval_batches = None
            driver.evaluated += 1
        self.monitor.step("val")

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self._driver and self._driver.trains:
            self._driver.evaluated = 0
        elif self._driver:
            self._driver = None
            self.monitor.close()

    on_predict = on_evaluate

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._driver:
            self._driver.saved()

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Every other event, including those that a later transformers adds."""
        base = getattr(sys.modules.get("transformers.trainer_callback"), "TrainerCallback", None)
        if name.startswith("on_") and hasattr(base, name):
            return _ignore
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _ignore(*_: Any, **__: Any) -> None:
    pass
