"""Records one call's allocations and frees, with the module and the line that each belongs to.

The allocators report to torch's profiler, so a kernel's scratch memory and compiled code are seen too. A dispatch mode
would miss both, and changes some results and turns `torch.compile` off.
"""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle

from leakcb.heap import tree
from leakcb.support import frames, torch_private, user_code
from leakcb.support.frames import Line

MARK = "leakcb "
# Following lines may add this much to the call. Beyond it, only the lines that call a module are known.
_TRACING_SECONDS = 0.15
_IGNORE_HOOKS = ("ignore", re.compile(r"Using `torch.compile\(module\)` when there are global"), UserWarning, None, 0)
_set_compiler = torch_private.frame_compiler_switch()


class InModule(NamedTuple):
    """The innermost running module is now this one."""

    identity: int
    name: str
    outer: InModule | None


class OnLine(NamedTuple):
    """The user's code is now on this line; if not `sure`, on it or past it."""

    line: Line
    sure: bool = True


class Freed(NamedTuple):
    """A storage that was there before the call is being freed."""

    key: int


Mark = InModule | OnLine | Freed | None
"""None means that no module is running now."""


class Recording:
    """Each of `marks` has an event in the profile, whose name is `MARK` and its index."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self.events: list[torch_private.ProfileEvent] = []
        self.met_compiled_code = False
        self._module: InModule | None = None
        self._line: Line = ("", 0)
        self._tracing = False
        self._open = False
        self._hooks: list[RemovableHandle] = []
        self._watches: list[weakref.ref[Any]] = []

    def watch(self, storages: Iterable[tuple[int, torch.UntypedStorage]]) -> None:
        """The host's allocator does not report the freeing of what it handed out before the profile began."""
        self._watches = [weakref.ref(each, functools.partial(self._on_free, key)) for key, each in storages]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        stop = torch_private.start_event_profile()
        if stop is None:
            raise RuntimeError("peak() needs torch's profiler, which is already running; call it outside the profiler")
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self.events.extend(stop()))
            stack.callback(self._close)
            self._open = True
            stack.enter_context(_ignoring_the_warning_about_hooks())
            for hook in (self._before_module, self._after_module):
                torch_private.never_compile(hook.__code__)
            stack.callback(self._unhook)
            self._hook()
            # Code that was compiled beside a global hook would be compiled again once the hook is gone.
            stack.callback(torch_private.around_compilations(self._unhook, self._hook))
            if frames.Tracer.is_possible() and all(map(torch_private.never_compile, frames.TRACER_CODE)):
                tracer = frames.Tracer(self, _TRACING_SECONDS, _set_compiler)
                self._tracing = True
                stack.callback(tracer.stop)
                tracer.start()
            yield

    def on_line(self, line: Line) -> None:
        if line != self._line:
            self._line = line
            self._mark(OnLine(line))

    def on_call(self, code: CodeType) -> bool:
        self.met_compiled_code |= code.co_name == "compile_wrapper"
        return False

    def wants(self, line: frames.Line) -> bool:
        return False

    def on_variables(self, call: frames.Call) -> None:
        """Never called, since `wants` is always false."""

    def on_stop(self) -> None:
        self._tracing = False
        self._mark(OnLine(self._line, sure=False))

    def _hook(self, *_: object) -> None:
        self._hooks = self._hooks or [
            modules.register_module_forward_pre_hook(self._before_module),
            modules.register_module_forward_hook(self._after_module, always_call=True),
        ]

    def _unhook(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_module(self, module: torch.nn.Module, _: object) -> None:
        """The hooks switch `torch.compile` off while they run, or it would compile the functions that they call."""
        if not is_compiling():
            compiler = _set_compiler(None)
            try:
                self._enter(module)
            finally:
                _set_compiler(compiler)

    def _after_module(self, *_: object) -> None:
        if not is_compiling():
            compiler = _set_compiler(None)
            try:
                self._leave()
            finally:
                _set_compiler(compiler)

    def _enter(self, module: torch.nn.Module) -> None:
        self._module = InModule(id(module), tree.class_name(module), outer=self._module)
        self._mark(self._module)
        if not self._tracing:
            own = [line for line in frames.running_lines() if user_code.is_user_file(line[0])]
            self._line = own[-1] if own else self._line
            self._mark(OnLine(self._line, sure=False))

    def _leave(self) -> None:
        self._module = self._module and self._module.outer
        self._mark(self._module)

    def _on_free(self, key: int, _: object) -> None:
        compiler = _set_compiler(None)
        try:
            self._mark(Freed(key))
        finally:
            _set_compiler(compiler)

    def _mark(self, mark: Mark) -> None:
        if self._open:
            self.marks.append(mark)
            torch_private.mark_profile(f"{MARK}{len(self.marks) - 1}")

    def _close(self) -> None:
        self._open = False
        self._watches = []


torch_private.never_compile(Recording._on_free.__code__)


@contextlib.contextmanager
def _ignoring_the_warning_about_hooks() -> Iterator[None]:
    # The list is edited directly, since `catch_warnings` makes Python show the user's warnings anew.
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    filters.insert(0, _IGNORE_HOOKS)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The call has reset the filters.
            filters.remove(_IGNORE_HOOKS)
