"""The part of a line watch that looks inside libraries: where a container grows, and which calls lead to a line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CodeType

from leakcb.support import frames, user_code
from leakcb.support.frames import Line

_MOST_CALLS = 64


class LibraryLines:
    """It hears only of the functions that have one of the `lines`, or that spell the name of a container."""

    def __init__(
        self, lines: Sequence[Line], lengths: Mapping[Hashable, tuple[Sequence[str], Callable[[], float]]]
    ) -> None:
        """`lengths` has each container's names and measure."""
        self._callers: dict[Hashable, Counter[Line]] = {line: Counter() for line in lines}
        self._rises: dict[Hashable, list[Line]] = {key: [] for key in lengths}
        """The line that added each new item."""
        self._names = {name for names, _ in lengths.values() for name in names}
        self._measures = {key: measure for key, (_, measure) in lengths.items()}
        self._values = {key: measure() for key, measure in self._measures.items()}
        self._files = {file for file, _ in lines}
        self._line: Line | None = None

    def follows(self, code: CodeType) -> bool:
        if not self._names.isdisjoint(code.co_names):
            return not user_code.is_plumbing(code.co_filename)
        if code.co_filename not in self._files:
            return False
        return any((code.co_filename, number) in self._callers for _, _, number in code.co_lines())

    def on_line(self, line: Line) -> None:
        """This line is about to run, in the user's code or in a function that is followed."""
        for key, measure in self._measures.items():
            value = measure()
            change = int(value - self._values[key])
            if self._line and change > 0:
                self._rises[key] += [self._line] * min(change, _MOST_CALLS)
            elif value and change < 0:  # What is added and soon taken out again, as a hook may be, is not the growth.
                del self._rises[key][change:]
            self._values[key] = value
        if user_code.is_user_file(line[0]):
            self._line = None
        elif not user_code.is_plumbing(line[0]):  # The lines of any generator are heard of, torch's too.
            self._line = line
        callers = self._callers.get(line)
        if callers is not None and callers.total() < _MOST_CALLS:
            callers.update([each for each in frames.running_lines() if user_code.is_editable(each[0])][-1:])

    def rose_on(self, key: Hashable) -> Line | None:
        return next(iter(_most_frequent_first(Counter(self._rises.get(key, ())))), None)

    def callers_of(self, line: Hashable) -> tuple[Line, ...]:
        return _most_frequent_first(self._callers.get(line))

    def release(self) -> None:
        self._measures = {}


def _most_frequent_first(counts: Counter[Line] | None) -> tuple[Line, ...]:
    return tuple(line for line, _ in counts.most_common()) if counts else ()
