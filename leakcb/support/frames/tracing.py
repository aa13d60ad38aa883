"""Follows a thread through the user's code, line by line.

Before Python 3.13, a function installed with `sys.settrace` copies a frame's variables and then writes them back, which
can undo an assignment by another thread. So tracing goes around `sys.settrace`.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Protocol

from leakcb.support import user_code
from leakcb.support.frames.stacks import Call, Line, call_of, is_users, line_of, outwards, stack_of
from leakcb.support.frames.variables import CO_RESUMABLE, c_function

# The events of a trace function in C, by their numbers there.
_CALL, _LINE, _RETURN = 0, 2, 3
_SECONDS_PER_EVENT = 5e-7
# Of the ids of `sys.monitoring`, these two are not set aside for a kind of tool.
_SPARE_TOOLS = (4, 3)


class Listener(Protocol):
    """What a `Tracer` reports to. An error that a method raises is raised on the user's line."""

    def on_line(self, line: Line) -> None:
        """The thread moves to this line of the user's code, or to `("", 0)` when it leaves that code altogether."""

    def on_call(self, code: CodeType) -> bool:
        """A function that is not the user's starts or resumes. Return whether `wants` should hear of its lines."""

    def wants(self, line: Line) -> bool:
        """Whether `on_variables` should be called before this line runs."""

    def on_variables(self, call: Call) -> None:
        """The call must not be kept."""

    def on_stop(self) -> None:
        """Tracing has ended, for whatever reason."""


class Tracer:
    """Follows the current thread through the user's code, until it is stopped or has used up `most_seconds`.

    `set_compiler` is `torch_private.frame_compiler_switch()`. Compiled code is passed over: its lines and variables
    are the compiler's, though they bear the name of the user's file.
    """

    def __init__(self, listener: Listener, most_seconds: float, set_compiler: Callable[[Any], Any]) -> None:
        self.seconds = 0.0
        self._listener: Listener | None = listener
        self._most_seconds = most_seconds
        self._set_compiler = set_compiler
        self._thread = get_ident()
        self._pid = os.getpid()
        self._tools: list[int] = []
        self._followed: dict[int, CodeType] = {}

    @staticmethod
    def is_possible() -> bool:
        """False beside a debugger or a coverage tool."""
        if sys.version_info >= (3, 12):
            if any(map(sys.monitoring.get_tool, (sys.monitoring.DEBUGGER_ID, sys.monitoring.COVERAGE_ID))):
                return False
        return sys.gettrace() is None

    @property
    def active(self) -> bool:
        """False also once another trace function has taken this one's place."""
        replaced = sys.version_info < (3, 12) and get_ident() == self._thread and sys.gettrace() is not _HOOK
        return self._listener is not None and not replaced

    def start(self) -> None:
        _tracers.add(self)
        if sys.version_info < (3, 12):
            _HOOK.tracer = self
            self.listen(True)
        else:
            for tool in _SPARE_TOOLS:
                try:
                    sys.monitoring.use_tool_id(tool, "leakcb")
                except ValueError:  # Another thread's tracer has it, or another tool.
                    continue
                self._tools.append(tool)
                for event, kind in _MONITORED.items():
                    sys.monitoring.register_callback(tool, event, functools.partial(self._on_event, kind))
                for frame in filter(self._follows, stack_of()):
                    self._follow(frame.f_code)
                self.listen(True)
                return
            self.stop()

    def listen(self, on: bool) -> None:
        """Turn the events on or off, unless this is another thread or another trace function has taken over."""
        if self._listener is None or get_ident() != self._thread:
            return
        if sys.version_info >= (3, 12):
            for tool in self._tools:
                sys.monitoring.set_events(tool, sum(_MONITORED) - _IN_USERS_CODE if on else 0)
        elif on and sys.gettrace() is None:
            _set_trace(ctypes.cast(ctypes.pythonapi.PySequence_DelSlice, ctypes.c_void_p), _HOOK)
        elif not on and sys.gettrace() is _HOOK:
            sys.settrace(None)

    def stop(self) -> None:
        """May be called again, and from any thread."""
        listener, self._listener = self._listener, None
        _tracers.discard(self)
        if sys.version_info < (3, 12):
            if _HOOK.tracer is self and sys.gettrace() is _HOOK:
                sys.settrace(None)
        else:
            tools, self._tools = self._tools, []
            for tool in tools:
                sys.monitoring.set_events(tool, 0)
                for code in list(self._followed.values()):
                    sys.monitoring.set_local_events(tool, code, 0)
                for event in _MONITORED:
                    sys.monitoring.register_callback(tool, event, None)
                sys.monitoring.free_tool_id(tool)
            self._followed = {}
        if listener is not None:
            listener.on_stop()

    def _on_event(self, kind: int, *_: object) -> None:
        # The compiler is told to skip this function, and is turned off before any other is called.
        compiler = self._set_compiler(None)
        try:
            self.seconds += _SECONDS_PER_EVENT
            listener = self._listener
            if get_ident() != self._thread and self.seconds <= self._most_seconds:
                return
            if listener is None or self.seconds > self._most_seconds:
                self.stop()
                return
            if compiler is not None:
                return
            frame = sys._getframe(_EVENT_DEPTH)
            if not user_code.is_user_file(frame.f_code.co_filename):
                self._in_library(listener, kind, frame)
            elif os.getpid() != self._pid:  # A forked worker inherits the tracer.
                self.stop()
            elif kind == _CALL:
                self._follow(frame.f_code)
            elif kind in (_LINE, _RETURN):
                self._at_users_line(listener, kind, frame)
        finally:
            self._set_compiler(compiler)

    def _follows(self, frame: FrameType) -> bool:
        return is_users(frame)

    def _in_library(self, listener: Listener, kind: int, frame: FrameType) -> None:
        if kind == _LINE:
            self._show(listener, frame)
        elif kind == _CALL and listener.on_call(frame.f_code):
            self._follow(frame.f_code)
        elif kind == _CALL and sys.version_info < (3, 12) and not frame.f_code.co_flags & CO_RESUMABLE:
            frame.f_trace_lines = False  # A library's lines would use up the time for nothing.

    def _at_users_line(self, listener: Listener, kind: int, frame: FrameType) -> None:
        # Time spent waiting for a core is not counted, so that a busy machine sees as much as an idle one.
        start = time.thread_time()
        if kind == _LINE:
            listener.on_line(line_of(frame))
            self._show(listener, frame)
        else:  # A return goes back to the line of the nearest caller that is the user's.
            caller = next(filter(is_users, outwards(frame.f_back)), None)
            listener.on_line(line_of(caller) if caller else ("", 0))
        self.seconds += max(_SECONDS_PER_EVENT, time.thread_time() - start)

    def _show(self, listener: Listener, frame: FrameType) -> None:
        if listener.wants(line_of(frame)):
            listener.on_variables(call_of(frame))

    def _follow(self, code: CodeType) -> None:
        if sys.version_info >= (3, 12) and id(code) not in self._followed:
            self._followed[id(code)] = code
            for tool in self._tools:
                sys.monitoring.set_local_events(tool, code, _IN_USERS_CODE)


class DeepTracer(Tracer):
    """Follows libraries' lines too, except those of Python, torch and the frameworks, which count as their callers'.

    Before each line and each return, `wants` and `on_variables` come first, and then `on_line`. The answer of `on_call`
    is whether `on_variables` should be given that call's arguments.
    """

    def _follows(self, frame: FrameType) -> bool:
        return is_users(frame) or not user_code.is_plumbing(frame.f_code.co_filename)

    def _in_library(self, listener: Listener, kind: int, frame: FrameType) -> None:
        code = frame.f_code
        if not self._follows(frame):
            if kind == _CALL and listener.on_call(code):
                start = time.thread_time()
                listener.on_variables(call_of(frame))
                self.seconds += time.thread_time() - start
            if kind == _CALL and sys.version_info < (3, 12) and not code.co_flags & CO_RESUMABLE:
                frame.f_trace_lines = False
        elif os.getpid() != self._pid:
            self.stop()
        elif kind == _CALL:
            self._follow(code)
        elif kind in (_LINE, _RETURN):
            self._at_users_line(listener, kind, frame)

    def _at_users_line(self, listener: Listener, kind: int, frame: FrameType) -> None:
        start = time.thread_time()
        going_on = frame if kind == _LINE else next(filter(self._follows, outwards(frame.f_back)), None)
        line = line_of(going_on) if going_on else ("", 0)
        if listener.wants(line):
            listener.on_variables(call_of(frame))
        listener.on_line(line)
        self.seconds += max(_SECONDS_PER_EVENT, time.thread_time() - start)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For leakcb's own heavy work, which a running tracer would make ten times slower."""
    tracers = [tracer for tracer in _tracers.copy() if tracer.active]
    try:
        for tracer in tracers:
            tracer.listen(False)
        yield
    finally:
        for tracer in tracers:
            tracer.listen(True)


class _TraceHook(threading.local):
    """Receives the events of Python 3.10 and 3.11, which take a C function `int f(object, frame, event, argument)`.

    A ctypes callback would swallow the errors of signal handlers, `KeyboardInterrupt` too. `PySequence_DelSlice` has
    the same calling convention, and passes errors on. It takes the frame and the event for two integers, and runs
    `del hook[frame:event]`. There is one hook and it is never freed, since Python calls it without holding it.
    """

    tracer: Tracer | None = None

    def __delitem__(self, key: slice) -> None:
        if self.tracer is not None:
            # The event is a C `int`, so the upper half of the integer is arbitrary.
            self.tracer._on_event(key.stop & 0xFF)

    def __call__(self, *_: object) -> None:
        """Someone has saved `sys.gettrace()`, and installed it again through `sys.settrace`."""
        sys.settrace(None)


@atexit.register
def _stop_tracers() -> None:
    """A tracer must not run in the finalizers that are called while Python takes its modules apart."""
    for tracer in _tracers.copy():
        tracer.stop()


_tracers: set[Tracer] = set()
_HOOK = _TraceHook()
TRACER_CODE = (Tracer._on_event.__code__, _TraceHook.__delitem__.__code__, _TraceHook.__call__.__code__)
"""The functions that Python calls while tracing, which torch.compile must be told to skip."""
if sys.version_info < (3, 12):
    _EVENT_DEPTH = 2
    _set_trace = c_function("PyEval_SetTrace", None, ctypes.c_void_p, ctypes.py_object)
else:
    _EVENT_DEPTH = 1
    _events = sys.monitoring.events
    _MONITORED = {
        _events.LINE: _LINE,
        **dict.fromkeys((_events.PY_START, _events.PY_RESUME, _events.PY_THROW), _CALL),
        **dict.fromkeys((_events.PY_RETURN, _events.PY_YIELD, _events.PY_UNWIND), _RETURN),
    }
    _IN_USERS_CODE = _events.LINE | _events.PY_RETURN | _events.PY_YIELD
