"""A failure inside leakcb is reported once, and training goes on."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator

from leakcb.model.findings import prefix
from leakcb.model.secrets import without_credentials
from leakcb.support import console
from leakcb.support.signals import pass_on_signals, suppress

LOG_VARIABLE = "_LEAKCB_FAILURE_LOG"
"""Names a file to which every contained failure is appended, so that leakcb's own tests can fail on one."""


class Speaker:
    """Prints for one rank. When many ranks have the same message, only the first few print it."""

    def __init__(self) -> None:
        self.join(0, 1)

    def join(self, rank: int, ranks: int, may_print: Callable[[str], bool] | None = None) -> None:
        """`may_print` is given what a message is about, and says whether it is this rank's turn."""
        self._prefix, self._may_print = prefix(rank, ranks), may_print

    def may_print(self, about: str) -> bool:
        return self._may_print is None or self._may_print(about)

    def warn(self, text: str, about: str = "") -> None:
        if self.may_print(about or text):
            console.warn(f"{self._prefix}: {text}")

    def inform(self, text: str, about: str = "") -> None:
        if self.may_print(about or text):
            console.inform(f"{self._prefix}: {text}")


class InternalErrors:
    """Contains failures, and tells each kind once."""

    def __init__(self) -> None:
        self.speaker = Speaker()
        self._told: set[str] = set()

    def has_told(self, *kinds: str) -> bool:
        return not self._told.isdisjoint(kinds)

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self.speaker.warn(f"{message}. The run goes on.", kind)

    def report(self, kind: str, message: str, details: str = "") -> None:
        if kind not in self._told and (path := os.environ.get(LOG_VARIABLE)):
            with contextlib.suppress(OSError), open(path, "a") as log:
                log.write(f"{message}\n{details}")
        self.warn_once(kind, message)

    @contextlib.contextmanager
    def contained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.caught(what, error)

    def caught(self, what: str, error: Exception) -> None:
        pass_on_signals(error)
        with suppress(Exception):  # there may be no memory left to say it with
            # As text, since a log record with the exception would keep the run's frames alive.
            details = without_credentials("".join(traceback.format_exception(error)))
            console.LOG.debug("%s", details)
            self.report(what, f"{what} failed ({type(error).__name__}: {error})", details)
