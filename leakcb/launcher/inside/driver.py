"""The driver of a plain loop that the launcher has found."""

from __future__ import annotations

from pathlib import Path

from leakcb.engine.loop import Driver


class LoopDriver(Driver):
    def __init__(self, default_log_dir: str) -> None:
        super().__init__()
        self._default = Path(default_log_dir)

    def default_log_dir(self, run: str) -> Path:
        return self._default
