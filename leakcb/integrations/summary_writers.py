"""Feeds a Trainer's own TensorBoard writer."""

from __future__ import annotations

from collections.abc import Callable

from leakcb.support.signals import suppress


def feed_if_open(writer: object, feed: Callable[[], object]) -> None:
    """A closed `SummaryWriter` would open another file for a point, with a thread that the job does not expect."""
    # The Trainer may also close it while a point for a slow store is on its way.
    with suppress(RuntimeError, OSError):
        if getattr(writer, "all_writers", True) is not None:
            feed()
