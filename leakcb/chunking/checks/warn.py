"""Warns at the user's line, however deep in a loop or a backward pass the cause was noticed."""

from __future__ import annotations

import warnings
from typing import Any

from leakcb.support import frames, user_code

# Python notes here which warnings it has shown, as it does in each module's `__warningregistry__`.
_shown: dict[str, dict[Any, Any]] = {}


def warn(message: str) -> None:
    calls = list(zip(frames.running_lines(), frames.running_modules(), strict=True))
    users = [call for call in calls if user_code.is_user_file(call[0][0])]
    (file, line), module = (users or calls or [(("", 0), "")])[-1]
    warnings.warn_explicit(message, UserWarning, file, line, module, _shown.setdefault(file, {}))
