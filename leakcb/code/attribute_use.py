"""When the user's code will read an attribute: in the step that is stopped, only once the loops are over, or never."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from leakcb.code.bytecode.routine import Access, Op, Routine, is_comprehension, is_top_level
from leakcb.code.effort import UnreadCodeError
from leakcb.code.functions import Function
from leakcb.code.liveness import Need, StoppedProgram
from leakcb.support.frames import Call

# The Trainers call these before the first step, and these after the last.
_SET_UP = ("__init__", "setup", "configure_model", "configure_optimizers", "on_load_checkpoint", "on_fit_start")
_WRAP_UP = ("on_train_end", "on_fit_end", "teardown")
# A function's callers are followed this many levels up, and so many of them at each.
_CALL_DEPTH = 3
_MOST_CALLERS = 8


class _Read(NamedTuple):
    """`function` is the one around a comprehension, and never the comprehension itself."""

    function: Function
    access: Access


class AttributeUse:
    """`calls` are the user's running ones. `is_in_step` says whether all that is left of one belongs to this step."""

    def __init__(self, program: StoppedProgram, calls: Sequence[Call], is_in_step: Callable[[Call], bool]) -> None:
        self._functions = program.functions
        self._stops = [program.stopped(call) for call in calls]
        self._running = {call.code.co_name for call in calls}
        self._is_in_step = is_in_step

    def need(self, attribute: str) -> Need:
        """It is `NOW` wherever the code leaves a doubt."""
        try:
            return self._need(attribute)
        except UnreadCodeError:
            return Need.NOW

    def _need(self, attribute: str) -> Need:
        routines = self._functions.mentioning(attribute)
        accesses = (each for routine in routines for each in routine.accesses if each.place.op is Op.ATTRIBUTE)
        is_set = any(each.place.name == attribute and not each.reads for each in accesses)
        # An attribute that the user's code does not set is a library's, and one that it spells may go to `getattr`.
        if not is_set or any(_spells(routine, attribute) for routine in routines):
            return Need.NOW
        if any(stopped.unread for stopped in self._stops):
            return Need.NOW
        reads = [each for each in self._reads(attribute) if each.access.place.op is Op.ATTRIBUTE]
        if all(each.function.name in _SET_UP and each.function.name not in self._running for each in reads):
            return Need.NEVER
        return Need.NOW if any(self._may_run_now(each, _CALL_DEPTH) for each in reads) else Need.LATER

    def _reads(self, name: str) -> list[_Read]:
        found = []
        for routine in self._functions.mentioning(name):
            self._functions.effort.spend(len(routine.accesses))
            function = self._functions.of(routine)
            while function.parent and is_comprehension(function.code):
                function = function.parent
            found += [_Read(function, each) for each in routine.accesses if each.reads and each.place.name == name]
        return found

    def _may_run_now(self, read: _Read, depth: int) -> bool:
        """Whether the running statements, or the loops around them, may come to this read."""
        function, access = read
        for stopped in self._stops:
            if not stopped.is_read:
                return True
            code = stopped.routine.code
            if code.co_filename != function.code.co_filename:
                continue
            is_running = access.line == stopped.call.line or access.place in stopped.operands
            if is_running or any(access.line in loop for loop in stopped.loops):
                return True
            if self._functions.add(code) is function:
                return self._is_in_step(stopped.call)
        if is_top_level(function.code):
            return False
        if function.name in _SET_UP + _WRAP_UP:
            return function.name in self._running
        callers = self._reads(function.name)
        # What the user's code never calls, a library does, and torch calls `forward` by itself.
        if not depth or not 0 < len(callers) <= _MOST_CALLERS or function.name == "forward":
            return True
        return any(self._may_run_now(caller, depth - 1) for caller in callers)


def _spells(routine: Routine, name: str) -> bool:
    """Whether it has the name as a string, alone or in a literal collection."""
    for statement in routine.statements:
        if statement.target and statement.target.name == "__static_attributes__":
            continue  # From Python 3.13, the compiler lists the attributes that a class's methods set.
        for constant in (node.value for node in statement.value.walk() if node.op is Op.CONSTANT):
            if constant == name or (type(constant) in (tuple, frozenset) and name in constant):
                return True
    return False
