"""A failure inside leakcb is reported once, and training goes on."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator

from leakcb.support import console
from leakcb.support.signals import pass_on_signals


class InternalErrors:
    def __init__(self) -> None:
        self._told: set[str] = set()
        self.prefix = "leakcb"
        self.may_print: Callable[[str], bool] = lambda _: True
        """Given what a message is about; false if enough other ranks have printed the same."""

    def report(self, kind: str, message: str) -> None:
        """Warn, unless a fault of this kind has been told already."""
        if kind not in self._told:
            self._told.add(kind)
            if self.may_print(kind):
                console.warn(f"{self.prefix}: {message}. The run goes on.")

    @contextlib.contextmanager
    def contained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.caught(what, error)

    def caught(self, what: str, error: Exception) -> None:
        pass_on_signals(error)
        with contextlib.suppress(Exception):  # there may be no memory left to say it with
            # As text: a log record with the exception would keep the run's frames alive.
            console.LOG.debug("%s", "".join(traceback.format_exception(error)))
            self.report(what, f"{what} failed ({type(error).__name__}: {error})")
