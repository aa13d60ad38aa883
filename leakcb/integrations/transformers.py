"""The Hugging Face Trainer's events. It calls them by name, so nothing here imports transformers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from leakcb.engine.engine import Engine
from leakcb.engine.loop import DrawIn, Loop, Notice
from leakcb.integrations.lengths import length_of
from leakcb.integrations.loggers import feed_if_open, inherits, tell_mlflow, tell_wandb
from leakcb.model.folders import AnyPath
from leakcb.model.position import RunLength
from leakcb.support import frames

# These integrations take what `on_log` gives them; the progress bar would print it.
_LOGGERS = ("WandbCallback", "MLflowCallback", "CometCallback", "ClearMLCallback", "TrackioCallback", "SwanLabCallback")


class TransformersLoop(Loop):
    """Reads one stage's progress from a Hugging Face Trainer, and asks it to save."""

    saves_together = True
    cannot_save = "the Trainer is not training"

    def __init__(self, args: Any, state: Any, control: Any, *, trains: bool) -> None:
        self.name = "fit" if trains else "evaluate"
        self.trains = trains
        self.args = args
        self.state = state
        self._control = control
        self.owner = self._trainer = _calling_trainer()
        self._evaluated = 0
        self._eval_batches: int | None = None
        self._redirection = contextlib.ExitStack()
        self._wandb_run: str | None = None
        self._mlflow_run: tuple[str, str] | None = None
        """Its tracking URI and its id. The Trainer's own callback ends the run before the final verdict is in."""
        self._note_runs()

    def stepped(self, control: Any) -> None:
        """Another callback may have replaced the Trainer's control."""
        self._control = control

    def evaluated(self, loader: Any) -> None:
        if not self._evaluated:
            self._eval_batches = length_of(loader)
        self._evaluated += 1

    def end_evaluation(self) -> None:
        self._evaluated = 0

    def end_save(self) -> None:
        self.is_saving = False
        self._redirection.close()

    def close(self) -> None:
        super().close()
        self.end_save()

    def ranks(self) -> tuple[int, int]:
        return self.args.process_index, self.args.world_size

    def default_log_dir(self, run: str) -> str | Path:
        named = os.environ.get("TENSORBOARD_LOGGING_DIR") or getattr(self.args, "logging_dir", None)
        if self.args.world_size == 1:  # Other ranks have no writer, and all must name the same folder.
            named = self.tensorboard_dir() or named
        return named or Path(self.args.output_dir, "runs", run)

    def tensorboard_dir(self) -> str | None:
        return next((str(writer.get_logdir()) for writer in self._of_callbacks("tb_writer")), None)

    def axis(self) -> int | None:
        return self.state.global_step if self.trains else None

    def seeds(self) -> Mapping[str, object]:
        trainer = self._trainer()
        return {} if trainer is None else {"model": trainer.model, "trainer": trainer}

    def run_length(self, phase: str) -> RunLength:
        state = self.state
        if phase != "train":
            left = None if self._eval_batches is None else max(0, self._eval_batches - self._evaluated)
            return RunLength(has_epochs=self.trains, steps_left=None if self.trains else left, phase_steps_left=left)
        left = max(0, state.max_steps - state.global_step)
        if not state.epoch or not state.global_step:
            return RunLength(has_epochs=True, steps_left=left)
        # `epoch` is fractional. Over a stream it runs from 0 to 1 in the whole run.
        per_epoch = state.global_step / state.epoch
        share_left = -state.epoch % 1
        in_epoch = min(left, round(per_epoch * share_left))
        return RunLength(
            has_epochs=True,
            only_epoch=state.max_steps <= per_epoch + 0.5,
            steps_left=left,
            epoch_steps_left=in_epoch,
            phase_steps_left=in_epoch,
        )

    def log(self, scalars: dict[str, float], step: int, draw_in: DrawIn) -> None:
        trainer = self._trainer()
        if trainer is None or not self.trains or not self.may_log:
            return
        self._note_runs()
        for callback in trainer.callback_handler.callbacks:
            own = getattr(callback, "__dict__", {})
            if inherits(callback, *_LOGGERS):
                if _has_run(own):
                    callback.on_log(self.args, self.state, self._control, model=trainer.model, logs=dict(scalars))
            elif writer := own.get("tb_writer"):
                # TensorBoard's `on_log` would put "train/" before each tag, and wait for the disk.
                draw = functools.partial(_draw, writer, scalars, step)
                draw_in(str(writer.get_logdir()), functools.partial(feed_if_open, writer, draw))

    def tell(self, notice: Notice) -> None:
        if not self.state.is_world_process_zero:
            return
        for wandb in self._of_callbacks("_wandb"):
            if wandb.run and self._wandb_run in (None, wandb.run.id):
                tell_wandb(wandb.run, notice)
        if self._mlflow_run:
            uri, run_id = self._mlflow_run
            tell_mlflow(sys.modules["mlflow"].MlflowClient(uri), run_id, notice)

    def _note_runs(self) -> None:
        """The stage may end after the next trial has opened a run of its own."""
        for wandb in self._of_callbacks("_wandb"):
            self._wandb_run = wandb.run.id if wandb.run else self._wandb_run
        for mlflow in self._of_callbacks("_ml_flow"):
            if run := mlflow.active_run():
                self._mlflow_run = (mlflow.get_tracking_uri(), run.info.run_id)

    def _of_callbacks(self, name: str) -> list[Any]:
        """The attribute of this name, from each of the Trainer's callbacks that has it set."""
        handler = getattr(self._trainer(), "callback_handler", None)
        values = (getattr(each, "__dict__", {}).get(name) for each in getattr(handler, "callbacks", ()))
        return [value for value in values if value is not None]

    def can_save(self) -> bool:
        return self.trains

    def is_resumable(self, phase: str) -> bool:
        return phase == "train"

    def checkpoint_place(self, log_dir: AnyPath, version: str) -> str:
        home = Path(self.args.output_dir)
        if (trainer := self._trainer()) is not None:  # Each trial of a search has a folder of its own.
            home = Path(trainer._get_output_dir(trial=getattr(trainer, "_trial", None)))
        if version:
            # The Trainer reads the step from the checkpoint's name. The underscore keeps the folder off the Hub.
            home /= f"_leakcb-{version}"
        return str(home / f"checkpoint-{self.state.global_step}")

    def save(self, place: str | None, *, stopping: bool) -> str:
        trainer = self._trainer()
        if self._control.should_save and not stopping:  # The Trainer's own save goes where the run expects it.
            place = self.checkpoint_place(Path(), "")
        elif place is not None and trainer is not None:
            home = str(Path(place).parent)
            self._redirection.enter_context(mock.patch.object(trainer, "_get_output_dir", lambda *_, **__: home))
            self._keep_older_checkpoints(trainer)
        # The Trainer saves right after this step's callbacks, and evaluates first only if it must.
        self._control.should_save = self.is_saving = True
        if stopping and (not self.args.metric_for_best_model or self.args.save_strategy == "best"):
            self._control.should_evaluate = False
        return f"saved {place}"

    def _keep_older_checkpoints(self, trainer: Any) -> None:
        """Under `save_total_limit` a save deletes others in its folder, which may be all that another run has left."""
        before_version_5 = (trainer, "_rotate_checkpoints")
        for owner, name in (before_version_5, (sys.modules["transformers.trainer"], "rotate_checkpoints")):
            if hasattr(owner, name):
                self._redirection.enter_context(mock.patch.object(owner, name, _ignore))


def _has_run(tracker: Mapping[str, Any]) -> bool:
    """Whether a tracker has an open run, by its callback's attributes. `on_log` would otherwise begin one."""
    if not tracker.get("_initialized", True):
        return False
    if mlflow := tracker.get("_ml_flow"):
        return mlflow.active_run() is not None
    return not tracker.get("_wandb") or tracker["_wandb"].run is not None


def _draw(writer: Any, scalars: dict[str, float], step: int) -> None:
    for tag, value in scalars.items():
        writer.add_scalar(tag, value, step)


def _calling_trainer() -> Callable[[], Any]:
    """A weak reference to the Trainer, found on the stack. Events do not pass it, and leaks are often in it."""
    base = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    trainer = frames.find_self(base, "transformers.trainer") if base else None
    return _ignore if trainer is None else weakref.ref(trainer)


class TransformersHooks:
    """Passes the Hugging Face Trainer's events on to the engine."""

    _engine: Engine

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # No event comes before the optimizer is made, or before the first batch of `evaluate()`.
        self._engine.expect(TransformersLoop(args, state, control, trains=False))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._engine.begin(TransformersLoop(args, state, control, trains=True))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if loop := self._open_loop():
            loop.stepped(control)
        self._engine.step("train")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._engine.end_epoch()
        if control.should_training_stop:
            self._engine.draw_last_point()

    def on_prediction_step(self, args: Any, state: Any, control: Any, eval_dataloader: Any = None, **_: Any) -> None:
        if self._open_loop() is None:  # no event marks the start of `evaluate()` or `predict()`
            self._engine.begin(TransformersLoop(args, state, control, trains=False))
        if loop := self._open_loop():
            loop.evaluated(eval_dataloader)
        self._engine.step("val")

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if loop := self._open_loop():
            loop.end_evaluation()
            if not loop.trains:
                self._engine.end()

    def on_save(self, *_: Any, **__: Any) -> None:
        self._end_save(written=True)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._end_save(written=False)

    on_predict = on_evaluate

    def _end_save(self, *, written: bool) -> None:
        if (loop := self._open_loop()) and loop.is_saving:
            loop.end_save()
            self._engine.saved("" if written else "the Trainer or another callback called the save off")

    def _open_loop(self) -> TransformersLoop | None:
        loop = self._engine.loop
        return loop if isinstance(loop, TransformersLoop) else None

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Every other event, including those that a later transformers adds."""
        base = getattr(sys.modules.get("transformers.trainer_callback"), "TrainerCallback", None)
        if name.startswith("on_") and hasattr(base, name):
            return _ignore
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _ignore(*_: Any, **__: Any) -> None:
    pass
