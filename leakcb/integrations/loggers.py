"""What both Trainers' adapters need in order to feed the user's own loggers."""

from __future__ import annotations

from collections.abc import Callable

from leakcb.support.signals import suppress


def inherits(logger: object, *names: str) -> bool:
    """Goes by the names of its classes, since importing a tracker's class would import the tracker."""
    return any(cls.__name__ in names for cls in type(logger).__mro__)


def feed_if_open(writer: object, feed: Callable[[], object]) -> None:
    """A closed `SummaryWriter` would open another file for a point, with a thread that the job does not expect."""
    # The Trainer may also close it while a point for a slow store is on its way.
    with suppress(RuntimeError, OSError):
        if getattr(writer, "all_writers", True) is not None:
            feed()
