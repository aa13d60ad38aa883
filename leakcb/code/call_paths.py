"""Whether a piece of code runs again and again, and under which tests."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Container
from typing import NamedTuple

from leakcb.code.bytecode.routine import Condition, Does, Expr, Op, Routine, Site
from leakcb.code.functions import Function
from leakcb.code.live_code import LiveCode
from leakcb.code.values import UNREADABLE
from leakcb.heap import tree
from leakcb.heap.objects import is_a, of_class
from leakcb.support import servers
from leakcb.support.frames import Line

_ONCE_FOR_AN_OBJECT = re.compile(r"__(init|new|post_init|del|exit|setstate)__")
_ONCE_FOR_A_RUN = re.compile(r"setup|teardown|prepare_data|configure_\w+|on_(fit|train|init)_(start|begin|end)")
STARTS_A_RUN = ("LeakMonitor", "LeakCallback", "Trainer")
# A library's object that grows by being used is used through these, which no call names.
_AT_EACH_USE = ("forward", "__call__", "__setitem__", "__getitem__", "__iter__", "__next__", "__exit__")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_DEPTH = 4
_MOST_PATHS = 16


class Test(NamedTuple):
    """A condition, with the routine that it is in."""

    routine: Routine
    condition: Condition


CallPath = tuple[Test, ...]
"""The tests on one chain of calls that leads to a statement."""


class CallPaths:
    """`concerns` says whether a call may be one on the object in question. `ran` is that of a `Sighting`."""

    def __init__(self, code: LiveCode, concerns: Callable[[Site, Routine], bool], ran: Container[Line]) -> None:
        self._code = code
        self._functions = code.functions
        self._concerns = concerns
        self._ran = ran
        self._found: dict[tuple[Site, int], list[CallPath]] = {}

    def to(self, site: Site, depth: int = _MOST_DEPTH) -> list[CallPath]:
        """Each path on which the statement can run again within this run; none if it cannot."""
        if (site, depth) not in self._found:
            self._found[site, depth] = self._find(site, depth)
        return self._found[site, depth]

    def to_own_variable(self, site: Site) -> list[CallPath]:
        """A function's own variable is new at each call, so that its callers can make it start afresh too."""
        repeats = (
            self._is_in_running_loop(site)
            or site.line in self._ran
            or any(self._is_called_again(site.routine, call) for call in self._functions.callers(site.routine))
        )
        return [tests_of(site)] if repeats else []

    def _find(self, site: Site, depth: int) -> list[CallPath]:
        routine = site.routine
        function = self._functions.of(routine)
        here = tests_of(site)
        if self._is_in_running_loop(site):
            return [here]
        if runs_once(function):
            return []
        if depth and (outer := self._through_references(routine, depth)):
            return [here + each for each in outer]
        # Where the depth has run out, the user's function may have callers that were not looked at.
        is_cut_short = not depth and routine.is_users
        return [here] if is_cut_short or site.line in self._ran or self._is_called_from_outside(function) else []

    def _through_references(self, routine: Routine, depth: int) -> list[CallPath]:
        """The paths on which the routine is called again."""
        found: list[CallPath] = []
        for site, called in self._functions.references(routine):
            if len(found) >= _MOST_PATHS:
                break
            if site.routine is routine or not self._concerns(site, routine):
                continue
            if not called:
                # It is handed to a thread, or as a callback, unless it is the program's entry point.
                if self._functions.of(routine).is_method or not self.runs_a_loop(routine):
                    found.append(())
            elif not self._functions.of(site.routine).running:
                found += self.to(site, depth - 1)
            elif self._is_called_again(routine, site):
                # The loops further out are a sweep's or a test's, which begin a new run each time.
                found.append(tests_of(site))
        return found[:_MOST_PATHS]

    def runs_a_loop(self, routine: Routine) -> bool:
        """Whether a call of it is inside one of its loops now."""
        self._code.effort.spend(len(routine.statements))
        return self._functions.of(routine).runs_in({loop for each in routine.statements for loop in each.loops})

    def _is_called_again(self, routine: Routine, call: Site) -> bool:
        self._code.effort.spend(len(routine.statements) + len(call.routine.statements))
        repeated = [each for each in call.routine.doing(Does.CALL) if each.loops]
        if any(each.value.callee in STARTS_A_RUN for each in routine.doing(Does.CALL) + repeated):
            return False
        # A trace sees a generator being called each time that it is resumed.
        was_seen = self._was_called(routine) and not routine.code.co_flags & _RESUMABLE
        caller = self._functions.of(call.routine)
        return was_seen or self._is_in_running_loop(call) or (overrides_a_library(caller) and not runs_once(caller))

    def _was_called(self, function: Routine | Function) -> bool:
        return (function.code.co_filename, function.code.co_firstlineno) in self._ran

    def _is_in_running_loop(self, site: Site) -> bool:
        function = self._functions.of(site.routine)
        loops = site.statement.loops
        if not function.running:
            return bool(loops and function.code.co_flags & _RESUMABLE)
        self._code.effort.spend(len(site.routine.statements))
        # Each round of a sweep's loop is a new run.
        starts = [each.line for each in site.routine.doing(Does.CALL) if each.value.callee in STARTS_A_RUN]
        return function.runs_in(loop for loop in loops if loop.isdisjoint(starts))

    def _is_called_from_outside(self, function: Function) -> bool:
        """Whether Python or a framework may call it, though no code in view does."""
        if function.running and not function.is_method:
            return False
        if not function.is_users:
            return function.name in _AT_EACH_USE or self._was_called(function)
        if function.is_method:
            is_special = function.name.startswith("__") and function.name.endswith("__")
            if is_special or function.cls is None:
                return True
            return overrides_a_library(function) or self._is_called_by_string(function.cls)
        flags = function.code.co_flags
        is_returned_closure = bool(flags & inspect.CO_NESTED) and function.parent is None
        # A decorator registers a handler, but one on a generator makes a context manager, whose uses are in view.
        is_registered = function.decorated and not flags & inspect.CO_GENERATOR
        return is_returned_closure or is_registered or servers.is_loaded()

    def _is_called_by_string(self, cls: type) -> bool:
        """Whether the user's `getattr` looks up a computed name on what may be an instance of this class."""
        for routine in self._functions.mentioning("getattr"):
            self._code.effort.spend(len(routine.statements))
            for statement in routine.doing(Does.CALL):
                arguments = statement.value.arguments
                is_lookup = routine.is_users and statement.value.callee == "getattr" and len(arguments) > 1
                if is_lookup and arguments[1].op is not Op.CONSTANT and self._may_be(routine, arguments[0], cls):
                    return True
        return False

    def _may_be(self, routine: Routine, expr: Expr, cls: type) -> bool:
        value = self._code.value(routine, expr)
        is_reused = any(each.loops for each in routine.stores(expr))
        return value is UNREADABLE or is_reused or is_a(value, cls)


def tests_of(site: Site) -> CallPath:
    return tuple(Test(site.routine, condition) for condition in site.statement.conditions)


def runs_once(function: Function) -> bool:
    """Whether Python calls it once for an object, or a Trainer once for a run."""
    is_hook = _ONCE_FOR_A_RUN.fullmatch(function.name) and overrides_a_library(function)
    return bool(is_hook or _ONCE_FOR_AN_OBJECT.fullmatch(function.name))


def overrides_a_library(function: Function) -> bool:
    bases = of_class(function.cls, "__mro__")[1:] if function.cls else ()
    return any(function.name in of_class(base, "__dict__") and not tree.is_users(base) for base in bases)
