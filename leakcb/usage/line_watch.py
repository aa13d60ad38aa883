"""Traces the user's lines for a few steps, to see on which one a quantity rises.

A torch mode would change results and compiled graphs; `sys.settrace` changes neither.
"""

from __future__ import annotations

import os
import sys
import time
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from leakcb.support import torch_private, user_code

Line = tuple[str, int]
Measure = Callable[[], float]
_SECONDS = 0.6
_SECONDS_PER_CALL = 1e-6
_MAX_CHANGES = 256
_KERNEL_FILES = {torch.nn.modules.conv.__file__: "convolution", torch.autograd.__file__: "backward"}


def length_of(container: Any, length: Callable[[Any], int]) -> Measure:
    """Lets go of the container at the first line after the user has."""
    box = [container]

    def measure() -> float:
        if box and sys.getrefcount(box[0]) <= 2:
            box.clear()
        return length(box[0]) if box else 0

    return measure


def possible() -> bool:
    """Not beside a debugger or a coverage tool, nor once torch.compile might take the tracer for code to compile."""
    monitoring = getattr(sys, "monitoring", None)
    tools = monitoring and any(monitoring.get_tool(tool) for tool in (monitoring.DEBUGGER_ID, monitoring.COVERAGE_ID))
    return sys.gettrace() is None and not tools and not torch_private.compilations()


class LineWatch:
    def __init__(self, measures: dict[Hashable, Measure]) -> None:
        self.changes: dict[Hashable, dict[Line, list[float]]] = {key: {} for key in measures}
        self.net: dict[Hashable, dict[Line, float]] = {key: {} for key in measures}
        self.library_files: dict[Line, set[str]] = {}
        """The files of the torch.nn layers that each line ran."""
        self.kernels: dict[Line, set[str]] = {}
        """The kinds of torch's work that each line ran: `convolution` and `backward`."""
        self.seconds = 0.0
        self.active = True
        self._measures = measures
        self._values = {key: measure() for key, measure in measures.items()}
        self._pid = os.getpid()
        self._line: Line = ("", 0)
        frames = [frame for frame in user_code.stack(sys._getframe()) if _traceable(frame.f_code)]
        # These lines only lead to the loop: `trainer.fit(...)`, `monitor.step()`.
        self._outer = {(frame.f_code.co_filename, frame.f_lineno) for frame in frames}
        self._tracer = self._on_call
        for frame in frames:
            frame.f_trace = self._on_line
        sys.settrace(self._tracer)

    def stop(self) -> None:
        self.active, self._measures = False, {}
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
        for frame in user_code.stack(sys._getframe()):
            if getattr(frame.f_trace, "__self__", None) is self:
                frame.f_trace = None
                if sys.version_info < (3, 11):
                    user_code.locals_of(frame)  # tracing has pinned them

    def rose_on(self, key: Hashable) -> Line | None:
        """The line with most of the rise. It is spread over many lines if another thread causes it."""
        rises = {line: sum(n for n in changes if n > 0) for line, changes in self.changes[key].items()}
        best = max(rises, key=rises.__getitem__, default=None)
        return (
            best if best and best[1] and rises[best] > sum(rises.values()) * 0.4 and best not in self._outer else None
        )

    def inner_net(self, key: Hashable) -> dict[Line, float]:
        return {line: net for line, net in self.net[key].items() if line not in self._outer and line[1]}

    def _on_call(self, frame: types.FrameType, _event: str, _arg: Any) -> Any:
        self.seconds += _SECONDS_PER_CALL
        if not self.active or self.seconds > _SECONDS:
            self.active, self._measures = False, {}
            sys.settrace(None)
            return None
        code = frame.f_code
        if _traceable(code):
            return self._on_line
        if sys.version_info < (3, 11) and user_code.is_user_file(code.co_filename):
            self._on_line(None, "call", None)  # what an untraced function of the user's does is not its caller's doing
        if code.co_name == "forward" and len(self.library_files) < _MAX_CHANGES:
            self.library_files.setdefault(self._line, set()).add(os.path.basename(code.co_filename))
        if code.co_filename in _KERNEL_FILES and len(self.kernels) < _MAX_CHANGES:
            self.kernels.setdefault(self._line, set()).add(_KERNEL_FILES[code.co_filename])
        return None

    def _on_line(self, frame: types.FrameType | None, event: str, _arg: Any) -> Any:
        start = time.perf_counter()
        try:
            self.seconds += _SECONDS_PER_CALL
            if self.seconds > _SECONDS or os.getpid() != self._pid:  # a forked worker inherits the tracer
                self.active, self._measures = False, {}
            for key, measure in self._measures.items():
                if change := (value := measure()) - self._values[key]:
                    self._values[key] = value
                    self.net[key][self._line] = self.net[key].get(self._line, 0) + change
                    if len(changes := self.changes[key].setdefault(self._line, [])) < _MAX_CHANGES:
                        changes.append(change)
            if event == "return" and frame:
                frame = frame.f_back
                while frame and not user_code.is_user_file(frame.f_code.co_filename):
                    frame = frame.f_back
            self._line = (frame.f_code.co_filename, frame.f_lineno) if frame and _traceable(frame.f_code) else ("", 0)
        except Exception:  # an error here would surface on the user's line
            self.active, self._measures = False, {}
        self.seconds += time.perf_counter() - start
        if not self.active and sys.gettrace() is self._tracer:
            sys.settrace(None)
        return self._on_line if self.active else None


def _traceable(code: types.CodeType) -> bool:
    # Python 3.10 writes a traced frame's cells back after each line, which can undo another thread's assignment.
    if sys.version_info < (3, 11) and (code.co_cellvars or set(code.co_freevars) - {"__class__"}):
        return False
    return user_code.is_user_file(code.co_filename)
