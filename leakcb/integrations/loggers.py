"""What both Trainers' adapters need in order to feed the user's own loggers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from leakcb.engine.loop import Notice
from leakcb.support.signals import suppress

# By the id of a tracker's run, the mildness and the source of the verdict that it has.
_told: dict[str, tuple[int, str]] = {}


def inherits(logger: object, *names: str) -> bool:
    """Goes by the names of its classes, since importing a tracker's class would import the tracker."""
    return any(cls.__name__ in names for cls in type(logger).__mro__)


def feed_if_open(writer: object, feed: Callable[[], object]) -> None:
    """A closed `SummaryWriter` would open another file for a point, with a thread that the job does not expect."""
    # The Trainer may also close it while a point for a slow store is on its way.
    with suppress(RuntimeError, OSError):
        if getattr(writer, "all_writers", True) is not None:
            feed()


def is_open(wandb_run: Any) -> bool:
    """A W&B run that has finished refuses everything."""
    return wandb_run is not None and not getattr(wandb_run, "_is_finished", False)


def tell_wandb(run: Any, notice: Notice) -> None:
    if is_open(run) and _takes(run.id, notice):
        run.summary.update(dict(notice.fields))


def tell_mlflow(client: Any, run_id: str, notice: Notice) -> None:
    """A run that has ended still takes tags, and stays ended."""
    if _takes(run_id, notice):
        for name, text in notice.fields.items():
            client.set_tag(run_id, name, text)


def _takes(run_id: str, notice: Notice) -> bool:
    """Trainers may share a tracker's run, and a clean test by one must not replace the leak that another has found."""
    mildness, source = _told.get(run_id, (notice.mildness, notice.source))
    if source != notice.source and mildness < notice.mildness:
        return False
    _told[run_id] = (notice.mildness, notice.source)
    return True
