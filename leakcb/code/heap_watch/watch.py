"""Reads the heap's live bytes at each line for a few steps."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch

from leakcb.code.heap_watch.passing import LineRun, Passing
from leakcb.code.heap_watch.result import KeepingLine, keeping_line
from leakcb.probes import malloc
from leakcb.support import frames, torch_private, user_code
from leakcb.support.frames import Line
from leakcb.support.signals import pass_on_signals

_SECONDS = 1.5
# Growth that comes only every so many steps is waited for, up to the second number.
_STEPS, _MOST_STEPS = 10, 100
_MOST_RUNS = 20_000
# A change matters from this size, and from this share of a step's growth. malloc's count is not exact below the size.
_LEAST_BYTES, _LEAST_SHARE = 1024, 1 / 64
# The heap is no longer read between lines that have run this often without changing it.
_QUIET_VISITS = 16
_NOWHERE: Line = ("", 0)
_TORCH = os.path.dirname(torch.__file__) + os.sep


class HeapSighting(NamedTuple):
    """The default is that of a watch that could not be made."""

    keeper: KeepingLine | None = None
    ran: frozenset[Line] = frozenset()


def _guarded(method: Callable[[HeapWatch, Any], Any]) -> Callable[[HeapWatch, Any], Any]:
    """An error would otherwise be raised on the user's line."""

    @functools.wraps(method)
    def guarded(watch: HeapWatch, argument: Any) -> Any:
        try:
            return method(watch, argument)
        except Exception as error:
            watch.tracer.stop()
            pass_on_signals(error)

    return guarded


class HeapWatch:
    """Listens to a `frames.DeepTracer`. `rate` is the growth per step that is to be explained."""

    def __init__(self, rate: float, step: int) -> None:
        self._rate = rate
        self._least = max(_LEAST_BYTES, _LEAST_SHARE * rate)
        self._first_step = step
        self._passing = Passing(self._least)
        self._run = LineRun(_NOWHERE, step)
        self._runs: list[LineRun] = []
        self._slight: Counter[tuple[Line, int]] = Counter()
        self._visits: Counter[Line] = Counter()
        self._net: Counter[Line] = Counter()
        self._varying: set[Line] = set()
        """The lines that have changed the heap, if only little by little."""
        self._loud: set[Line] = set()
        """Those that have changed it by much at once, and whose variables are therefore read at each run."""
        self._unread: set[Line] = set()
        """The quiet lines that have run since the heap was last read."""
        self._callers: dict[Line, Line | None] = {}
        # These lines, such as `trainer.fit(...)`, only lead to the loop.
        self._outer = {_NOWHERE, *frames.running_lines()}
        self._is_read = False
        self._gains: Counter[int] = Counter()
        self._nodes = torch_private.next_sequence_number()
        self.tracer = frames.DeepTracer(self, _SECONDS, torch_private.frame_compiler_switch())
        # A compilation makes millions of calls, and keeps memory that another detector accounts for.
        self._unhook = torch_private.around_compilations(lambda *_: self.tracer.listen(False), self._resume)
        self.pass_over()
        self.tracer.start()

    def pass_over(self) -> None:
        """What the heap has gained since it was last read is leakcb's own."""
        self._level = malloc.live_bytes()

    def is_done(self, step: int) -> bool:
        """Call at each step, before leakcb's other work."""
        if not self.tracer.active or len(self._runs) > _MOST_RUNS:
            return True
        if step > self._run.step:
            self._read()
            self._end_run(LineRun(self._run.line, step))
        steps = self._counted_steps()
        has_grown = sum(self._gains[each] for each in steps) >= self._rate * len(steps) / 2
        return len(steps) >= (_STEPS if has_grown else _MOST_STEPS)

    def finish(self) -> HeapSighting:
        self.tracer.stop()
        self._unhook()
        steps = self._counted_steps()
        self._passing.restore_kept(steps.stop - 1)
        keeper = keeping_line(self._runs, self._slight, steps, self._callers)
        return HeapSighting(keeper, frozenset(self._visits.keys() - self._outer))

    @_guarded
    def wants(self, line: Line) -> bool:
        self._is_read = not (self._is_quiet(line) and self._is_quiet(self._run.line))
        return self._is_read and self._read()

    @_guarded
    def on_variables(self, call: frames.Call) -> None:
        named = (dict.get(call.namespace, name) for name in call.code.co_names)
        self._passing.note([*(value for _, value in call.variables), *named], self._run)

    @_guarded
    def on_line(self, line: Line) -> None:
        self._visits[line] += 1
        if not self._is_read:
            self._unread.update((self._run.line, line))
            self._run.line = line
            return
        ended = self._run.line
        if ended in self._varying and ended not in self._callers and ended not in self._outer:
            self._note_caller(ended)
        self._end_run(LineRun(line, self._run.step))

    def on_call(self, code: CodeType) -> bool:
        """The arguments of torch's layers are the results of the layers before them."""
        is_torch = code.co_filename.startswith(_TORCH)
        self._run.in_torch |= is_torch
        self._run.in_autograd |= code.co_filename == torch.autograd.__file__
        return is_torch and code.co_name == "forward"

    def on_stop(self) -> None:
        """It holds none of the user's objects."""

    def _resume(self, *_: object) -> None:
        self.pass_over()
        self.tracer.listen(True)

    def _counted_steps(self) -> range:
        """The first step meets tensors that were made before it, and the last leaves some for the next to free."""
        steps = range(self._first_step, self._run.step)
        return steps[1:-1] if len(steps) > 3 else steps

    def _is_quiet(self, line: Line) -> bool:
        return self._visits[line] > _QUIET_VISITS and line not in self._varying

    def _read(self) -> bool:
        """Give the present run the heap's change, and return whether its line is loud."""
        run = self._run
        run.size = malloc.live_bytes() - self._level
        if self._unread:  # Any of them may have made the change.
            if abs(run.size) >= self._least:
                self._varying |= self._unread
            self._unread = set()
            run.line = _NOWHERE
        self._net[run.line] += run.size
        if max(abs(self._net[run.line]), abs(run.size)) >= _LEAST_BYTES:
            self._varying.add(run.line)
        if abs(run.size) >= self._least:
            self._loud.add(run.line)
        return run.line in self._loud

    def _end_run(self, following: LineRun) -> None:
        run, self._run = self._run, following
        nodes, self._nodes = self._nodes, torch_private.next_sequence_number()
        self._gains[run.step] += run.size
        self._level += run.size
        if run.line in self._loud or run.shapes:
            run.in_autograd |= self._nodes > nodes
            run.in_torch |= run.in_autograd
            self._passing.settle(run)
            self._runs.append(run)
            self.pass_over()
        elif run.size:
            self._slight[run.line, run.step] += run.size

    def _note_caller(self, line: Line) -> None:
        """The innermost call is the line's own, or one that the line has made."""
        outer = reversed(frames.running_lines()[:-1])
        self._callers[line] = next((each for each in outer if user_code.is_editable(each[0])), None)
