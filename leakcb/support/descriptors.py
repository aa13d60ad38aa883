"""File descriptors that leakcb keeps open. A job that closes all of them may then reuse their numbers for its own."""

from __future__ import annotations

import contextlib
import os


class KeptDescriptor:
    """An open descriptor, which is closed only while its number still stands for the same file."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._file = os.fstat(number)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self.number), self._file):
                os.close(self.number)
