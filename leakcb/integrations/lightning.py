"""Lightning's hooks, for both `lightning.pytorch` and `pytorch_lightning`."""

from __future__ import annotations

import functools
import math
import multiprocessing
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest import mock

from leakcb.engine.engine import Engine
from leakcb.engine.loop import DrawIn, Loop, Notice
from leakcb.integrations.loggers import feed_if_open, inherits, is_open, tell_mlflow, tell_wandb
from leakcb.model.folders import AnyPath, is_url
from leakcb.model.position import RunLength
from leakcb.support.after_import import after_import

MODULE_METHODS = ("log", "log_dict")
"""Lightning puts these on every callback for each stage, and they keep the model alive."""
_BATCH_COUNTS = {"val": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}


class LightningLoop(Loop):
    """Reads one stage's progress from a Lightning Trainer, and saves through it."""

    saves_together = True
    cannot_save = "the Trainer is not fitting"

    def __init__(self, trainer: Any) -> None:
        self.name = str(getattr(trainer.state.fn, "value", "fit"))
        self.owner = self._trainer = weakref.ref(trainer)
        self._fits = self.name == "fit"
        self._evaluated = (0, 0)

    def evaluated(self, batch: int, loader: int) -> None:
        """Note the index of the last batch outside training, and that of its loader."""
        self._evaluated = (batch, loader)

    @property
    def trainer(self) -> Any:
        return self._trainer()

    def ranks(self) -> tuple[int, int]:
        return self.trainer.global_rank, self.trainer.world_size

    def default_log_dir(self, run: str) -> str:
        # Not `trainer.log_dir`, which is a collective.
        loggers = self.trainer.loggers if self.trainer.is_global_zero else []
        for logger in sorted(loggers, key=lambda each: not inherits(each, "TensorBoardLogger")):
            if folder := _folder_of(logger):
                return str(folder)
        return _join(self.trainer.default_root_dir, f"leakcb_logs/{run}")

    def knows_log_dir(self) -> bool:
        return bool(self.trainer.is_global_zero)

    def axis(self) -> int | None:
        trainer = self.trainer
        if not self._fits or trainer is None:
            return None
        return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))

    def accumulation(self) -> float:
        trainer = self.trainer
        if not self._fits or trainer is None:
            return 1.0
        # An epoch's last step takes whatever batches are left.
        batches, group = trainer.num_training_batches, trainer.accumulate_grad_batches
        return float(batches / math.ceil(batches / group) if 0 < batches < math.inf else group)

    def tensorboard_dir(self) -> str | None:
        folders = (str(each.log_dir) for each in self.trainer.loggers if inherits(each, "TensorBoardLogger"))
        return next(folders, None)

    def seeds(self) -> Mapping[str, object]:
        trainer = self.trainer
        if trainer is None:
            return {}
        return {"model": trainer.lightning_module, "datamodule": trainer.datamodule, "trainer": trainer}

    def run_length(self, phase: str) -> RunLength:
        if self.trainer is None:
            return RunLength()
        if phase == "train":
            return _training_length(self.trainer)
        batch, loader = self._evaluated
        counts = getattr(self.trainer, _BATCH_COUNTS[phase])
        batches = sum(counts[loader:]) if isinstance(counts, list) else counts
        left = _finite(batches - batch - 1)
        return RunLength(has_epochs=self._fits, steps_left=None if self._fits else left, phase_steps_left=left)

    def log(self, scalars: dict[str, float], step: int, draw_in: DrawIn) -> None:
        trainer = self.trainer
        if trainer is None or not trainer.is_global_zero or not self.may_log:
            return
        for logger in trainer.loggers:
            send = functools.partial(logger.log_metrics, dict(scalars), step=step)
            experiment = vars(logger).get("_experiment")
            if inherits(logger, "TensorBoardLogger"):
                if experiment:
                    draw_in(str(logger.log_dir), functools.partial(feed_if_open, experiment, send))
            elif not inherits(logger, "WandbLogger") or is_open(experiment):
                send()

    def tell(self, notice: Notice) -> None:
        trainer = self.trainer
        if trainer is None or not trainer.is_global_zero:
            return
        for logger in trainer.loggers:
            # A logger's `experiment` and `run_id` would begin a run.
            own = vars(logger)
            if inherits(logger, "WandbLogger"):
                tell_wandb(own.get("_experiment"), notice)
            elif inherits(logger, "MLFlowLogger") and own.get("_run_id"):
                tell_mlflow(own["_mlflow_client"], own["_run_id"], notice)

    def can_save(self) -> bool:
        return self._fits

    def is_resumable(self, phase: str) -> bool:
        accumulating = getattr(self.trainer.fit_loop, "_should_accumulate", lambda: False)
        return phase != "train" or not accumulating()

    def checkpoint_place(self, log_dir: AnyPath, version: str) -> str:
        suffix = f"-{version}" if version else ""
        return _join(self._checkpoint_dir(log_dir), f"leakcb-step={self.trainer.global_step}{suffix}.ckpt")

    def save(self, place: str | None, *, stopping: bool) -> str:
        # Older releases count a batch only after this hook, and would train on it again when they resume.
        loop, strategy = self.trainer.fit_loop.epoch_loop, self.trainer.strategy
        uncounted = int(self.trainer.training and not hasattr(loop, "restarted_on_train_batch_end"))
        counters = (loop.batch_progress.total, loop.batch_progress.current)
        for counter in counters:
            counter.completed += uncounted
        try:
            with mock.patch.object(strategy, "barrier", functools.partial(_skip_last_barrier, strategy.barrier)):
                self.trainer.save_checkpoint(place)
        finally:
            for counter in counters:
                counter.completed -= uncounted
        return f"saved {place}"

    def _checkpoint_dir(self, log_dir: AnyPath) -> str:
        trainer = self.trainer
        for callback in trainer.checkpoint_callbacks:
            if folder := getattr(callback, "dirpath", None):
                return str(folder)
        # The Trainer saves none of its own. If it was given a URL, the local disk may not outlive the job.
        root = getattr(trainer.logger, "save_dir", None) or trainer.default_root_dir
        return _join(root if is_url(root) and not is_url(log_dir) else log_dir, "checkpoints")


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _NotYetImported
else:

    class _NotYetImported:
        """Stands in for Lightning's `Callback`, as Python cannot add bases to a class that has only `object`."""


class LightningHooks(_NotYetImported):
    """Passes Lightning's hooks on to the engine. It becomes a `Callback` of each namespace that the user imports."""

    _engine: Engine

    # Lightning skips a hook that cannot be called, and spends microseconds on each of the others.
    if not TYPE_CHECKING:
        on_train_batch_start = on_before_zero_grad = on_before_backward = None
        on_after_backward = on_before_optimizer_step = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._engine.begin(LightningLoop(trainer))
        # Under ddp_spawn and ddp_fork only the parent gets `on_exception`, and of the error only its text.
        if multiprocessing.parent_process() and trainer.strategy.launcher and hasattr(trainer, "_run_stage"):
            trainer._run_stage = functools.partial(_run_stage, self, trainer, trainer._run_stage)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """A stage that had nothing to do, or that the Tuner ran, reaches no other end."""
        self._engine.end()
        for name in MODULE_METHODS:
            vars(self).pop(name, None)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._engine.step("train")

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._evaluated("val", batch_idx, dataloader_idx)

    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._evaluated("test", batch_idx, dataloader_idx)

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._evaluated("predict", batch_idx, dataloader_idx)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # The module clears its lists after this, and the engine measures them at the next step.
        self._engine.end_epoch()
        loop = self._engine.loop
        if loop and trainer.loggers and (trainer.should_stop or loop.run_length("train").steps_left == 0):
            self._engine.draw_last_point()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self._engine.end()

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._engine.end()

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._engine.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._engine.fail(exception, LightningLoop(trainer))
        self.teardown(trainer, pl_module, "")

    def _evaluated(self, phase: str, batch: int, loader: int) -> None:
        if isinstance(loop := self._engine.loop, LightningLoop):
            loop.evaluated(batch, loader)
        self._engine.step(phase)


def _run_stage(hooks: LightningHooks, trainer: Any, run: Callable[[], object]) -> object:
    vars(trainer).pop("_run_stage", None)
    try:
        return run()
    except BaseException as error:
        hooks.on_exception(trainer, None, error)
        raise


def _inherit_callback(module: ModuleType) -> None:
    """Importing Lightning takes seconds, which a user of another Trainer should not pay."""
    bases = [base for base in LightningHooks.__bases__ if base is not _NotYetImported]
    LightningHooks.__bases__ = (*bases, module.Callback)


after_import("lightning.pytorch.callbacks.callback", _inherit_callback)
after_import("pytorch_lightning.callbacks.callback", _inherit_callback)


def _training_length(trainer: Any) -> RunLength:
    batches = trainer.num_training_batches
    in_epoch = batches - trainer.fit_loop.epoch_loop.batch_progress.current.ready
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    later_epochs = epochs - trainer.current_epoch - 1
    left = in_epoch
    if later_epochs > 0:
        left += later_epochs * batches
    if trainer.max_steps >= 0:
        left = min(left, (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
    # `current_epoch` has already moved on when training ends.
    is_first = trainer.current_epoch == 0 or trainer.fit_loop.epoch_progress.current.started == 1
    return RunLength(
        has_epochs=math.isfinite(batches) or epochs > 1,
        only_epoch=is_first and left <= in_epoch and math.isfinite(left),
        steps_left=_finite(left),
        epoch_steps_left=_finite(in_epoch),
        phase_steps_left=_finite(in_epoch),
    )


def _skip_last_barrier(barrier: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A rank whose save fails skips the barrier that ends it, and cannot know which collective the others are in.

    So no rank enters that barrier, and they learn through the store who has finished.
    """
    if args != ("Trainer.save_checkpoint",):
        barrier(*args, **kwargs)


def _join(folder: object, name: str) -> str:
    """`Path` would drop one of the two slashes of a URL."""
    return f"{str(folder).removesuffix('/')}/{name}"


def _folder_of(logger: object) -> object:
    """The Trainer asks only these two kinds for their folder. Another's property may be the user's code."""
    if inherits(logger, "TensorBoardLogger", "CSVLogger"):
        return getattr(logger, "log_dir", None)
    return vars(logger).get("log_dir")


def _finite(value: float) -> float | None:
    return max(0, value) if math.isfinite(value) else None
