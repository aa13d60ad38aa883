"""The time for which one piece of leakcb's work may hold up a job.

Each kind of work is bounded by a count, so that a busy machine gives the same answers. This deadline is the backstop
for a slow machine, and for many kinds of work that fall into one step.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import time
from collections.abc import Iterator

# Work notices the deadline a little late, and no pause may pass two seconds.
_SECONDS = 1.4
# A search of the whole heap cannot stop halfway, so it begins only if this much time is left.
_SEARCH_SECONDS = 0.4

_deadline = contextvars.ContextVar("leakcb_deadline", default=math.inf)


@contextlib.contextmanager
def limited() -> Iterator[None]:
    token = _deadline.set(min(deadline(), time.thread_time() + _SECONDS))
    try:
        yield
    finally:
        _deadline.reset(token)


def deadline() -> float:
    """On the clock of this thread's CPU time. There is none outside of `limited()`."""
    return _deadline.get()


def is_over() -> bool:
    return time.thread_time() > deadline()


def has_time_for_a_search() -> bool:
    return time.thread_time() + _SEARCH_SECONDS < deadline()
