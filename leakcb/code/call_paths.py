"""Whether a piece of code runs again and again, and under which tests."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Container
from typing import NamedTuple

from leakcb.code.bytecode.routine import Condition, Does, Expr, Op, Routine, Step
from leakcb.code.code_index import CodeIndex, Function, is_method
from leakcb.code.values import UNREADABLE
from leakcb.heap import tree
from leakcb.heap.objects import is_a, of_class
from leakcb.support import servers, user_code

# Python calls the first of these once for an object, and the Trainers call the others once for a run.
_ONCE = re.compile(r"__(init|new|post_init|del|exit|setstate)__")
_HOOKS_ONCE = re.compile(r"setup|teardown|prepare_data|configure_\w+|on_(fit|train|init)_(start|begin|end)")
_STARTS_A_RUN = frozenset(("LeakMonitor", "LeakCallback", "Trainer"))
# A library's object that grows by being used is used through these, which no call names.
_AT_EACH_USE = ("forward", "__call__", "__setitem__", "__getitem__", "__iter__", "__next__", "__exit__")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_DEPTH, _MOST_WAYS = 4, 16


class Test(NamedTuple):
    """A condition, with the routine that it is in."""

    routine: Routine
    condition: Condition


CallPath = tuple[Test, ...]
"""The tests on one chain of calls that leads to an action."""


class CallPaths:
    """`concerns` says whether a call may be meant for the object in question. `ran` is that of a `Sighting`."""

    def __init__(
        self, index: CodeIndex, concerns: Callable[[Step, Routine], bool], ran: Container[tuple[str, int]]
    ) -> None:
        self._index, self._concerns, self._ran = index, concerns, ran
        self._found: dict[tuple[Step, int], list[CallPath]] = {}

    def to(self, step: Step, depth: int = _MOST_DEPTH) -> list[CallPath]:
        """Each way in which the step can run again within this run; none if it cannot."""
        if (step, depth) not in self._found:
            self._found[step, depth] = self._find(step, depth)
        return self._found[step, depth]

    def _find(self, step: Step, depth: int) -> list[CallPath]:
        routine = step.routine
        function, here = self._index.function(routine), tests_of(step)
        if self._is_in_running_loop(step):
            return [here]
        if self.runs_once(function):
            return []
        found: list[CallPath] = []
        for mention, called in self._index.references(routine) if depth else ():
            if len(found) >= _MOST_WAYS:
                break
            if mention.routine is routine or not self._concerns(mention, routine):
                continue
            if not called:  # It is handed to a thread, or as a callback, unless it is the program's entry point.
                found += [] if self._runs_the_loop(function) else [here]
            elif self._index.function(mention.routine).running:
                # The loops further out are a sweep's or a test's, which begin a new run each time.
                found += [here + tests_of(mention)] if self._is_called_again(routine, mention) else []
            else:
                found += [here + outer for outer in self.to(mention, depth - 1)]
        untold = not depth and user_code.is_user_file(routine.code.co_filename)
        if found or not (self._is_called_from_outside(function) or step.line in self._ran or untold):
            return found[:_MOST_WAYS]
        return [here]

    def to_own_variable(self, step: Step) -> list[CallPath]:
        """A function's own variable is new at each call, so that its callers can make it start afresh too."""
        if self._is_in_running_loop(step) or step.line in self._ran:
            return [tests_of(step)]
        mentions = (mention for mention, called in self._index.references(step.routine) if called)
        return [tests_of(step)] if any(self._is_called_again(step.routine, each) for each in mentions) else []

    def runs_once(self, function: Function) -> bool:
        name = function.code.co_name
        return bool(_ONCE.fullmatch(name) or (_HOOKS_ONCE.fullmatch(name) and _overrides_a_library(function)))

    def _is_called_again(self, routine: Routine, call: Step) -> bool:
        self._index.effort.spend(len(routine.actions) + len(call.routine.actions))
        calls = [*routine.doing(Does.CALL), *(each for each in call.routine.doing(Does.CALL) if each.loops)]
        if any(each.value.callee in _STARTS_A_RUN for each in calls):
            return False
        # A generator counts as called each time that it is resumed.
        code = routine.code
        was_seen = (code.co_filename, code.co_firstlineno) in self._ran and not code.co_flags & _RESUMABLE
        return was_seen or self._is_in_running_loop(call) or _overrides_a_library(self._index.function(call.routine))

    def _runs_the_loop(self, function: Function) -> bool:
        actions = self._index.routine(function).actions
        self._index.effort.spend(len(actions))
        loops = {loop for action in actions for loop in action.loops}
        return not is_method(function) and any(call.line in loop for call in function.running for loop in loops)

    def _is_in_running_loop(self, step: Step) -> bool:
        function, loops = self._index.function(step.routine), step.action.loops
        if not function.running:
            return bool(loops and function.code.co_flags & _RESUMABLE)
        self._index.effort.spend(len(step.routine.actions))
        # Each round of a sweep's loop is a new run.
        starts = [each.line for each in step.routine.doing(Does.CALL) if each.value.callee in _STARTS_A_RUN]
        within_run = [loop for loop in loops if loop.isdisjoint(starts)]
        return any(call.line in loop for loop in within_run for call in function.running)

    def _is_called_from_outside(self, function: Function) -> bool:
        """Whether Python or a framework may call it, though no code in view does."""
        code = function.code
        if function.running and not is_method(function):
            return False
        if not user_code.is_user_file(code.co_filename):
            return code.co_name in _AT_EACH_USE or (code.co_filename, code.co_firstlineno) in self._ran
        if is_method(function):
            special = code.co_name.startswith("__") and code.co_name.endswith("__")
            return (
                special or function.cls is None or _overrides_a_library(function) or self._calls_by_string(function.cls)
            )
        is_orphan = bool(code.co_flags & inspect.CO_NESTED) and function.parent is None
        # A decorator registers a handler, but one on a generator makes a context manager, whose uses are in view.
        return is_orphan or (function.wrapped and not code.co_flags & inspect.CO_GENERATOR) or servers.is_loaded()

    def _calls_by_string(self, cls: type) -> bool:
        """Whether `getattr` looks up a computed name on what may be an instance of this class."""
        for routine in self._index.mentioning(["getattr"]):
            self._index.effort.spend(len(routine.actions))
            calls = routine.doing(Does.CALL) if user_code.is_user_file(routine.code.co_filename) else []
            for call in (each.value for each in calls if each.value.callee == "getattr" and each.value.parts[2:]):
                if call.parts[2].op is not Op.CONSTANT and self._may_be(routine, call.parts[1], cls):
                    return True
        return False

    def _may_be(self, routine: Routine, expr: Expr, cls: type) -> bool:
        value = self._index.value(routine, expr)
        is_reused = any(each.loops for each in routine.stores(expr.op, expr.value))
        return value is UNREADABLE or is_reused or is_a(value, cls)


def tests_of(step: Step) -> CallPath:
    return tuple(Test(step.routine, condition) for condition in step.action.conditions)


def _overrides_a_library(function: Function) -> bool:
    bases = of_class(function.cls, "__mro__")[1:] if function.cls else ()
    return any(function.code.co_name in of_class(base, "__dict__") and not tree.is_users(base) for base in bases)
