"""What holds for every engine of a process. It imports nothing heavy, so `leakcb run` can use it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

observers: list[Callable[[Any], None]] = []
"""Each is called with an engine when that is made, and when it begins a stage."""


def is_disabled() -> bool:
    return os.environ.get("LEAKCB_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def announce(engine: object) -> None:
    for observer in observers:
        observer(engine)
