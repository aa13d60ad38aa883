"""`LeakCallback`: one class for Lightning's Trainer and Hugging Face's."""

from __future__ import annotations

import os
from typing import Any

from leakcb.engine.engine import Engine
from leakcb.integrations.lightning import MODULE_METHODS, LightningHooks
from leakcb.integrations.monitor import LeakMonitor, engine_of
from leakcb.integrations.transformers import TransformersHooks
from leakcb.model.findings import Finding
from leakcb.policy.loading import PolicySource


class TrainerHooks(LightningHooks, TransformersHooks):
    """Passes either Trainer's hooks on to an engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """The one hook that both Trainers have."""
        self._end_save(written=False)
        self._engine.end()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in MODULE_METHODS}


class LeakCallback(TrainerHooks):
    """Watches a Lightning or Hugging Face Trainer. One instance serves `fit`, then `test`, then `predict`.

    It adds nothing to checkpoints, so they load where leakcb is not installed.

    Args:
        policy: A preset's name, a YAML file's path, a mapping or a `DictConfig`.
        log_dir: The folder or fsspec URL for the curves and the run record; by default the Trainer's own log folder.
        **overrides: Policy keys, which go on top of `policy`.
    """

    def __init__(
        self, policy: PolicySource = "warn", *, log_dir: str | os.PathLike[str] | None = None, **overrides: Any
    ) -> None:
        if overrides.get("checkpoint") is not None:  # LightningCLI passes None
            raise TypeError("checkpoint is for LeakMonitor; LeakCallback saves through the Trainer")
        self.monitor = LeakMonitor(policy, log_dir=log_dir, **overrides)
        super().__init__(engine_of(self.monitor))
        self._engine.serve_trainers()

    @property
    def findings(self) -> list[Finding]:
        """What has been told so far: standing findings first, the worst first.

        Each rank has its own. The process that spawned or forked the ranks has those of all, once the stage is over.
        """
        return self._engine.findings
