"""Marks new autograd nodes with the lines that make them, and notes where hooks are registered.

In anomaly mode torch stores the result of `torch.fx.traceback.format_stack()` in each new node. While marking, that
function returns a `Mark`, which is freed with the last of its nodes. This touches no node and changes no result.
"""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.traceback
from torch.utils.hooks import RemovableHandle

from leakcb.support import frames, servers, torch_private, user_code

Stack = tuple[frames.Line, ...]
"""The nearest lines outside torch, innermost first."""

# One start marks no more nodes and hooks than this, which takes about a fifth of a second.
_MOST_MARKED = 12_000
_STACK_LINES = 8
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TENSOR_HOOKS = "leakcb hooks"
_ANOMALY_SWITCHES = ("is_anomaly_enabled", "is_anomaly_check_nan_enabled", "set_anomaly_enabled")
# A thread that waits in one of these may be given a model to run at any time.
_POOLS = {"concurrent.futures.thread", "multiprocessing.pool", "anyio._backends._asyncio"}
_set_compiler = torch_private.frame_compiler_switch()


class Mark(list[str]):
    """To torch it is a stack trace, which it prints if the user turns anomaly mode on and a backward fails."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(f'  File "{file}", line {line}\n' for file, line in reversed(stack))
        self.stack = stack
        self.order = 0
        """How many nodes were marked before its latest one."""


Marks = dict[Stack, "weakref.ref[Mark]"]


class Marker:
    """Patches torch from `start` to `stop`. It stops by itself wherever going on could be noticed."""

    running: Marker | None = None

    def __init__(self) -> None:
        self.hook_stacks: dict[int, Stack] = {}
        """By the id of the hook's handle."""
        self.backwards = 0
        self.backward_callers: set[frames.Line] = set()
        """The lines whose calls have run backward."""
        self.seconds = 0.0
        self._marks: Marks = {}
        self._count = 0
        self._thread: int | None = None
        self._marks_nodes = False
        self._checked_nan = True
        self._patches: list[tuple[Any, str, Any, Any]] = []
        self._unhook: Callable[[], None] | None = None

    def start(self, marks: Marks) -> None:
        """The new nodes' marks are added to `marks`. Where nodes cannot be marked safely, the rest is still noted."""
        self.stop()
        if Marker.running:
            return
        Marker.running = self
        if marks is not self._marks:
            self._marks = marks
            self._count = 0
        self._thread = None
        # The compiler would trace the patches, and compile again once they are gone.
        self._unhook = torch_private.around_compilations(self._restore, lambda *_: None)
        self._patch(RemovableHandle, "__init__", self._note_hook)
        self._replace(torch.autograd, "_engine_run_backward", self._unmarked)
        if torch.is_anomaly_enabled() or self._count >= _MOST_MARKED or _has_several_workers():
            return
        self._checked_nan = torch.is_anomaly_check_nan_enabled()
        self._patch(torch.fx.traceback, "format_stack", self._mark)
        for name in _ANOMALY_SWITCHES:
            self._patch(torch, name, self._give_way)
        # A thread that begins now could use a parameter whose lock torch holds while it asks for a mark.
        self._patch(threading.Thread, "start", self._give_way)
        self._marks_nodes = True
        torch._C.set_anomaly_enabled(True, False)

    def stop(self) -> None:
        self._restore()
        if self._unhook:
            self._unhook()
            self._unhook = None

    def _restore(self, *_: object) -> None:
        was_marking, self._marks_nodes = self._marks_nodes, False
        if was_marking and not torch._C.is_anomaly_check_nan_enabled():
            torch._C.set_anomaly_enabled(False, self._checked_nan)
        for owner, name, original, replacement in self._patches:
            if getattr(owner, name) is replacement:  # Another patch on top keeps this one, which then does nothing.
                setattr(owner, name, original)
        self._patches = []
        if Marker.running is self:
            Marker.running = None

    def _patch(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """`method` is given the original function, and then the call's arguments."""
        self._replace(owner, name, lambda original: _calling(functools.partial(method, original)))

    def _replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        replacement = wrap(original)
        self._patches.append((owner, name, original, replacement))
        setattr(owner, name, replacement)

    def _mark(self, format_stack: Callable[[], list[str]]) -> list[str]:
        began = time.thread_time()
        self._thread = self._thread or threading.get_ident()
        if not self._marks_nodes:
            return format_stack()
        if self._count >= _MOST_MARKED or self._thread != threading.get_ident():
            self._restore()
            return []
        stack = frames.nearest_lines(_STACK_LINES, outside=_TORCH)
        mark = self._marks[stack]() if stack in self._marks else None
        if mark is None:
            mark = Mark(stack)
            self._marks[stack] = weakref.ref(mark)
        mark.order = self._count
        self._count += 1
        self.seconds += time.thread_time() - began
        return mark

    def _note_hook(self, initialise: Callable[..., None], handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        initialise(handle, *args, **kwargs)
        if not self._patches or len(self.hook_stacks) >= _MOST_MARKED:
            return
        self.hook_stacks[handle.id] = frames.nearest_lines(_STACK_LINES, outside=_TORCH)
        # A node keeps a tensor's hooks after the tensor is gone, and has no way to show them.
        tensor: Any = frames.find_self(torch.Tensor, "torch._tensor")
        with torch_private.no_torch_function():
            if tensor is not None and tensor.grad_fn is not None:
                tensor.grad_fn.metadata.setdefault(_TENSOR_HOOKS, []).append(handle.hooks_dict_ref)

    def _give_way(self, switch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stop first. Whoever asks about anomaly mode would otherwise restore this setting later, for good."""
        self._restore()
        return switch(*args, **kwargs)

    def _note_backward(self) -> None:
        self.backwards += 1
        self.backward_callers.update(frames.running_lines())

    def _unmarked(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        """In anomaly mode, a node that backward makes would keep the node that made it, and errors would warn."""
        note = _calling(self._note_backward)

        def backward(*args: Any, **kwargs: Any) -> Any:
            note()
            if not self._marks_nodes or not torch._C.is_anomaly_enabled():
                return run_backward(*args, **kwargs)
            torch._C.set_anomaly_enabled(False, False)
            try:
                return run_backward(*args, **kwargs)
            finally:
                if self._marks_nodes:
                    torch._C.set_anomaly_enabled(True, False)
                    if not self._marks_nodes:  # Another thread has stopped the marking just now.
                        torch._C.set_anomaly_enabled(False, self._checked_nan)

        torch_private.never_compile(backward.__code__)
        return backward


def stack_of(node: Any) -> Stack:
    """Empty if the node has no mark."""
    mark = node.metadata.get("traceback_")
    return mark.stack if type(mark) is Mark else ()


def tensor_hooks_of(node: Any) -> list[dict[int, Any]]:
    """The tables of the hooks that were registered on the node's outputs while marking."""
    return [table for reference in node.metadata.get(_TENSOR_HOOKS, ()) if (table := reference())]


def survivors(marks: Marks) -> list[Mark]:
    return [mark for reference in list(marks.values()) if (mark := reference()) is not None]


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function may call it between two of its graphs, where the compiler would take it for the user's."""

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        compiler = _set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_compiler(compiler)

    torch_private.never_compile(uncompiled.__code__)
    return uncompiled


def _has_several_workers() -> bool:
    """torch asks for a mark while it holds a parameter's lock. A second thread that uses that parameter could hang."""
    workers = 0
    for thread in threading.enumerate():
        modules = frames.running_modules(thread.ident)
        if not _POOLS.isdisjoint(modules) or (thread is not threading.main_thread() and servers.runs_in(thread.ident)):
            return True
        runs_users_code = any(user_code.is_user_file(file) for file, _ in frames.running_lines(thread.ident))
        workers += runs_users_code or "torch.nn.modules.module" in modules
    return workers > 1


def _stop_in_child() -> None:
    if Marker.running:
        Marker.running.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
