"""Tells whether a step is a request that a server is answering. Nothing here imports a server."""

from __future__ import annotations

import sys
import threading

from leakcb.support import frames, shell, threads

# A thread that runs one of these modules is waiting for requests, or answering one.
_SERVERS = (
    *("uvicorn", "hypercorn", "daphne", "granian", "gunicorn", "waitress", "sanic", "starlette", "flask"),
    *("socketserver", "aiohttp.web", "tornado.web", "grpc._server"),
)
_PREFIXES = tuple(f"{name}." for name in _SERVERS)


def is_server(module: str) -> bool:
    return f"{module}.".startswith(_PREFIXES)


def is_loaded() -> bool:
    """Whether the process may be about to serve. Much of the standard library imports `socketserver` for nothing."""
    return any(name in sys.modules for name in _SERVERS if name != "socketserver")


def runs_in(thread: int | None) -> bool:
    return any(map(is_server, frames.running_modules(thread)))


def is_serving() -> bool:
    """Whether the current thread works for a server. A main loop beside a server, as for its metrics, does not."""
    if threads.is_main():
        return runs_in(None)
    return any(runs_in(thread.ident) for thread in threading.enumerate())


def is_concurrent() -> bool:
    """Whether the current code is one task among many, in a thread or under asyncio, as a request's handler is."""
    in_task = "asyncio.events" in frames.running_modules() and shell.current() is None
    return in_task or not threads.is_main()
