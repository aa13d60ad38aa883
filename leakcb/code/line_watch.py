"""Traces the user's lines for a few steps, to see on which one a quantity rises and how the tests on it turn out.

A torch mode would change results and compiled graphs. Tracing changes neither.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from leakcb.code.effort import Effort
from leakcb.code.functions import FunctionKey, key_of
from leakcb.code.library_lines import LibraryLines
from leakcb.code.limits import Form, Limit
from leakcb.code.sighting import GLOBALS, LimitReading, Sighting, read_limit
from leakcb.code.values import CallValues, Values
from leakcb.heap.objects import Reader
from leakcb.support import frames, torch_private
from leakcb.support.signals import pass_on_signals

Line = frames.Line
Measure = Callable[[], float]
_SECONDS = 0.6
_MAX_CHANGES = 256
# A line's variables are read this often, since a loop's variable may be the holder in a later round only.
_MOST_VISITS = 4
# A rise that another thread causes is spread over many lines, so that none has this share of it.
_LEAST_SHARE = 0.4


class _Reference:
    """Stands in for a weak reference to a list or dict, which cannot have one."""

    def __init__(self, container: object) -> None:
        self._container = container

    def __call__(self) -> object:
        # One of these two references is this object's, and the other is the call's argument.
        if sys.getrefcount(self._container) <= 2:
            self._container = None
        return self._container


# A container has one `_Reference` at most, since two would each take the other for the user's.
_references: weakref.WeakValueDictionary[int, _Reference] = weakref.WeakValueDictionary()


class Length:
    """Measures a container, and lets go of it before the next line or call once the user has."""

    def __init__(self, container: object, length: Callable[[Any], int], library_names: Sequence[str] = ()) -> None:
        self._length = length
        self.library_names = library_names
        """The names by which a library's code adds to the container."""
        self.container: Callable[[], object]
        if type(container).__weakrefoffset__:
            self.container = weakref.ref(container)
        elif (shared := _references.get(id(container))) and shared() is container:
            self.container = shared
        else:
            self.container = _references[id(container)] = _Reference(container)

    def __call__(self) -> float:
        container = self.container()
        return 0 if container is None else self._length(container)


def possible() -> bool:
    """False beside a debugger or a coverage tool, and where torch.compile cannot be kept away from the tracer."""
    return frames.Tracer.is_possible() and all(map(torch_private.never_compile, frames.TRACER_CODE))


class _WatchedLimit(NamedTuple):
    holder: Hashable
    limit: Limit
    readings: list[LimitReading]


class LineWatch:
    """Takes each measure at each line of the user's code in this thread, and adds up the changes by line."""

    def __init__(
        self,
        measures: dict[Hashable, Measure],
        limits: Mapping[Hashable, Sequence[Limit]] | None = None,
        step: int = 0,
        library_lines: Sequence[Line] = (),
    ) -> None:
        """`limits` are read where they run, once in each step. Of the `library_lines`, the callers are noted."""
        self.step = self._first_step = step
        self.changes: dict[Hashable, dict[Line, list[float]]] = {key: {} for key in measures}
        self._measures = measures
        self._containers = {key: each.container for key, each in measures.items() if isinstance(each, Length)}
        lengths = ((key, each) for key, each in measures.items() if isinstance(each, Length) and each.library_names)
        self.libraries = LibraryLines(library_lines, {key: (each.library_names, each) for key, each in lengths})
        self._visits: Counter[Line] = Counter()
        self._called: set[Line] = set()
        self._aliases: dict[Hashable, set[tuple[FunctionKey, str]]] = {key: set() for key in measures}
        self._limits: dict[Line, list[_WatchedLimit]] = {}
        self._with_limits: set[int] = set()
        """The ids of the code objects that have a limit."""
        for key, own in (limits or {}).items():
            for limit in own:
                code = limit.routine.code
                self._limits.setdefault((code.co_filename, limit.line), []).append(_WatchedLimit(key, limit, []))
                self._with_limits.add(id(code))
        self._values = {key: measure() for key, measure in measures.items()}
        self._line: Line = ("", 0)
        # These lines, such as `trainer.fit(...)` and `monitor.step()`, only lead to the loop.
        self._outer = {self._line, *frames.running_lines()}
        self._tracer = frames.Tracer(self, _SECONDS, torch_private.frame_compiler_switch())
        # A compilation makes millions of calls, which would use up the tracer's time.
        self._unhook = torch_private.around_compilations(self._pause, self._resume)
        self._tracer.start()

    @property
    def active(self) -> bool:
        return self._tracer.active

    @property
    def seconds(self) -> float:
        """What the watch has cost so far."""
        return self._tracer.seconds

    def stop(self) -> None:
        self._tracer.stop()
        self._unhook()

    def rose_on(self, key: Hashable) -> Line | None:
        """The line with most of the rise, if one stands out."""
        rises = {line: sum(n for n in changes if n > 0) for line, changes in self.changes[key].items()}
        best = max(rises, key=rises.__getitem__, default=("", 0))
        return best if best not in self._outer and rises[best] > sum(rises.values()) * _LEAST_SHARE else None

    def is_read(self, times: int) -> bool:
        """Whether each limit has been read this often."""
        return all(len(each.readings) >= times for line in self._limits.values() for each in line)

    def sighting(self, key: Hashable) -> Sighting:
        fell = any(change < 0 for changes in self.changes[key].values() for change in changes)
        watched = (each for line in self._limits.values() for each in line if each.holder == key)
        return Sighting(
            step=self._first_step,
            line=self.rose_on(key),
            aliases=frozenset(self._aliases[key]),
            ran=frozenset(self._called.union(self._visits)),
            fell=fell,
            readings={each.limit.key: each.readings for each in watched},
            library_line=self.libraries.rose_on(key),
            callers=self.libraries.callers_of(key),
        )

    def on_line(self, line: Line) -> None:
        try:
            for key, measure in self._measures.items():
                value = measure()
                if change := value - self._values[key]:
                    self._values[key] = value
                    changes = self.changes[key].setdefault(self._line, [])
                    if len(changes) < _MAX_CHANGES:
                        changes.append(change)
        except Exception as error:  # It would otherwise be raised on the user's line.
            self._tracer.stop()
            pass_on_signals(error)
        self._line = line

    def on_call(self, code: CodeType) -> bool:
        for container in self._containers.values():
            container()  # This lets go of a container that a library has dropped.
        self._called.add((code.co_filename, code.co_firstlineno))
        return id(code) in self._with_limits or self.libraries.follows(code)

    def wants(self, line: Line) -> bool:
        self._visits[line] += 1
        try:
            self.libraries.on_line(line)
        except Exception as error:  # It would otherwise be raised on the user's line.
            self._tracer.stop()
            pass_on_signals(error)
        return bool(self._containers and self._visits[line] <= _MOST_VISITS) or bool(self._due(line))

    def on_variables(self, call: frames.Call) -> None:
        try:
            self._note_aliases(call)
            self._read_limits(call)
        except Exception as error:  # It would otherwise be raised on the user's line.
            self._tracer.stop()
            pass_on_signals(error)

    def on_stop(self) -> None:
        self._measures = {}
        self._containers = {}
        self.libraries.release()

    def _note_aliases(self, call: frames.Call) -> None:
        named = [((key_of(call.code), name), value) for name, value in call.variables]
        named += [((GLOBALS, name), dict.get(call.namespace, name)) for name in call.code.co_names]
        for key, container in self._containers.items():
            if (holder := container()) is not None:
                self._aliases[key].update(alias for alias, value in named if value is holder)

    def _read_limits(self, call: frames.Call) -> None:
        for key, limit, readings in self._due((call.code.co_filename, call.line)):
            if key_of(limit.routine.code) != key_of(call.code):
                continue
            scope = CallValues(limit.routine, dict(call.variables), call.namespace)
            size = self._values[key]
            reading = read_limit(limit, Values(Reader(), Effort()), scope, self.step, size)
            # A helper may be trimming another container this time.
            tests_length = limit.form is Form.LENGTH and limit.left.callee == "len"
            if not (tests_length and size and reading.left != size):
                readings.append(reading)

    def _pause(self, *_: object) -> None:
        self._tracer.listen(False)

    def _resume(self, *_: object) -> None:
        self._tracer.listen(True)

    def _due(self, line: Line) -> list[_WatchedLimit]:
        """The limits on the line that have not been read in this step."""
        return [each for each in self._limits.get(line, ()) if not each.readings or each.readings[-1].step < self.step]
