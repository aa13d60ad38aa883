"""A failure inside leakcb is reported once, and training goes on."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from leakcb.reporting import console


class Faults:
    def __init__(self) -> None:
        self._told: set[str] = set()

    def report(self, kind: str, message: str) -> None:
        """Warn, unless a fault of this kind has been told already."""
        if kind not in self._told:
            self._told.add(kind)
            console.warn(f"leakcb: {message}. The run goes on.")

    @contextlib.contextmanager
    def contained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # As text: a log record with the exception would keep the run's frames alive.
            console.LOG.debug("%s", traceback.format_exc())
            self.report(what, f"{what} failed ({type(error).__name__}: {error})")
