"""SIGTERM is how a service ends, and a process that dies of it runs no exit handlers.

leakcb sets no handler: the job would see it, and it could not run while the main thread is stuck in a call. So the
final verdict comes from uvicorn's own shutdown, or at the request of `leakcb run` before it passes the signal on.
"""

from __future__ import annotations

import functools
import signal
from collections.abc import Callable
from types import ModuleType
from typing import Any

from leakcb.support.after_import import after_import

enders: list[Callable[[], None]] = []
"""Each is called in turn when a service is told to end."""


def end_services() -> None:
    for end in list(enders):
        end()


def _hook_uvicorn(module: ModuleType) -> None:
    """uvicorn shuts down on SIGTERM, and then raises the signal again."""
    shutdown = module.Server.shutdown

    @functools.wraps(shutdown)
    async def shutting_down(server: Any, *args: Any, **kwargs: Any) -> Any:
        # The verdict comes first, since the app's own shutdown may clear what has leaked.
        if signal.SIGTERM in getattr(server, "_captured_signals", ()):
            end_services()
        return await shutdown(server, *args, **kwargs)

    module.Server.shutdown = shutting_down


after_import("uvicorn.server", _hook_uvicorn)
