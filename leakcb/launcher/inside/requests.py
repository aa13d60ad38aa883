"""Counts each request that uvicorn has answered as a step, and does the work in its timer, off the requests' path."""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import sys
from types import ModuleType
from typing import Any

from leakcb.launcher.inside.process import Process
from leakcb.model.findings import LeakError
from leakcb.support import console, frames

_WORKER_MODULE = "uvicorn._subprocess"


def install(process: Process, module: ModuleType) -> None:
    serve, on_tick = module.Server.serve, module.Server.on_tick

    @functools.wraps(serve)
    async def serving(server: Any, *args: Any, **kwargs: Any) -> Any:
        with process.errors.contained("attaching to uvicorn"):
            process.has_steps = True
            server.server_state.__class__ = _counting(process, server)
        return await serve(server, *args, **kwargs)

    @functools.wraps(on_tick)
    async def ticking(server: Any, *args: Any, **kwargs: Any) -> Any:
        # The engine is made before the first request, which would otherwise wait for it.
        with process.errors.contained("watching the server"):
            if _is_watched(process) and (engine := process.engine()):
                if not engine.is_watching:
                    process.plain_loop.count_in("request", serves=True)
                    engine.open()
                try:
                    engine.catch_up()
                except LeakError as error:
                    _stop(process, server, error)
                engine.attend()
        return await on_tick(server, *args, **kwargs)

    module.Server.serve, module.Server.on_tick = serving, ticking


def _stop(process: Process, server: Any, error: LeakError) -> None:
    """If the error were raised, it would only fail one request."""
    engine = process.engine()
    is_told = engine is not None and engine.policy.warns
    console.warn("leakcb: the policy is shutting the server down" if is_told else f"leakcb: {error}")
    process.turn_off()
    # A worker may die of its supervisor's SIGTERM before the launcher next asks, and the abort would not show.
    process.link.tell()
    server.should_exit = True
    # With --workers or --reload, uvicorn's supervisor would outlive this process, and start another in its place.
    supervisor = multiprocessing.parent_process()
    if supervisor and supervisor.pid == os.getppid() and _WORKER_MODULE in frames.running_modules():
        os.kill(os.getppid(), signal.SIGTERM)


def _is_watched(process: Process) -> bool:
    """A server in a job that trains is a dashboard."""
    return not process.off and not process.trains and "torch" in sys.modules


def _counting(process: Process, server: Any) -> type:
    """Each of uvicorn's protocols adds to `total_requests` once it has sent a response."""
    engine = None

    def count(state: Any, total: int) -> None:
        nonlocal engine
        vars(state)["total_requests"] = total
        if engine is None:
            engine = process.engine() if _is_watched(process) else None
            if engine is not None:
                process.plain_loop.count_in("request", serves=True)
        if engine is not None and not process.trains:
            try:
                engine.count("predict")
            except LeakError as error:
                _stop(process, server, error)

    counter = property(lambda state: vars(state)["total_requests"], count)
    return type("ServerState", (type(server.server_state),), {"total_requests": counter})
