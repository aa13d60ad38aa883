"""The code as it concerns one holder: the present value of each expression, and what each call would run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from leakcb.code.bytecode.routine import Expr, Op, Routine
from leakcb.code.effort import STATEMENT_COST
from leakcb.code.functions import Function, Functions, closure_of
from leakcb.code.values import UNREADABLE, CallValues, Method, Values, class_attribute
from leakcb.heap import tree
from leakcb.heap.objects import Reader, is_a
from leakcb.heap.tree import Node

# An argument is followed back through this many callers.
_MOST_CALLERS = 3
_UNKNOWN = Expr(Op.UNKNOWN)


class LiveCode:
    """It takes `self` to be an object on the way to the holder, wherever its class fits.

    `nodes` are those of the holder's path, and `instances` has the user's objects, in one list for each class. It must
    not outlive an inspection. Any question may raise `UnreadCodeError`.
    """

    def __init__(self, functions: Functions, reader: Reader, nodes: Sequence[Node], instances: list[list[Any]]) -> None:
        self.functions = functions
        self.effort = functions.effort
        self.reader = reader
        self.values = Values(reader, self.effort)
        self._on_path = [node.example for node in nodes[:-1]] + [nodes[0].owner, nodes[-1].owner, nodes[-1].example]
        self._instances = instances
        self._variables: dict[Routine, dict[str, Any]] = {}
        self._arguments: dict[tuple[Routine, str], Any] = {}
        self._callers_deep = 0
        # A library's own methods are what adds to its objects and takes from them.
        for node in nodes[-3:]:
            for obj in (node.owner, node.example):
                if obj is not None and not is_a(obj, type):
                    functions.add_class(type(obj), libraries=obj is node.example or not tree.is_users(node.owner))

    def value(self, routine: Routine, expr: Expr) -> Any:
        return self.values.of(expr, self.scope(routine))

    def scope(self, routine: Routine) -> CallValues:
        # A scope refers to this object, so keeping it here would make a cycle that keeps the user's objects alive.
        function = self.functions.of(routine)
        if routine not in self._variables:
            self._variables[routine] = self._known_variables(function)
        passed = functools.partial(self._passed, routine)
        return CallValues(routine, self._variables[routine], function.namespace, passed)

    def callees(
        self, routine: Routine, call: Expr, *, users_only: bool = False
    ) -> list[tuple[Routine, dict[str, Expr]]]:
        """What a call runs, with the expression that each parameter gets."""
        keyword_start = len(call.arguments) - len(call.value)
        keywords = dict(zip(call.value, call.arguments[keyword_start:], strict=False))
        found = []
        for function, instance in self._targets(routine, call):
            self.effort.spend(STATEMENT_COST)
            if users_only and not function.is_users:
                continue
            positional = call.arguments[:keyword_start]
            if instance:
                positional = (instance, *positional)
            given = dict(zip(_positional_parameters(function.code), positional, strict=False))
            found.append((self.functions.routine(function), given | keywords))
        return found

    def _targets(self, routine: Routine, call: Expr) -> list[tuple[Function, Expr | None]]:
        """Each function that it may run, with the expression for its `self`. Failing a live value, it goes by name."""
        target = self.value(routine, call.parts[0])
        if type(target) is CodeType:
            return [(self.functions.add(target), None)]
        if target is UNREADABLE:
            named = (each for each in self.functions.named(call.callee) if call.receiver or not each.is_method)
            return [(each, call.receiver if each.is_method else None) for each in named]
        instance = None
        if type(target) is Method:
            instance = call.receiver or _UNKNOWN
            target = target.function
        elif is_a(target, type):
            instance = _UNKNOWN
            target = class_attribute(target, "__init__")
        elif type(target) is not FunctionType:
            instance = call.parts[0]
            forward = class_attribute(type(target), "forward")
            target = class_attribute(type(target), "__call__") if forward is UNREADABLE else forward
        return [(self.functions.add(each.__code__, each), instance) for each in self.functions.unwrapped(target)[-1:]]

    def _known_variables(self, function: Function) -> dict[str, Any]:
        variables = closure_of(function.live) if function.live else {}
        if function.cls and function.is_method:
            selves = [each for each in self._on_path if is_a(each, function.cls)] or self._only_instance(function.cls)
            if selves:
                variables[function.code.co_varnames[0]] = selves[-1]
        if function.running:
            variables.update(function.running[-1].variables)
        return variables

    def _only_instance(self, cls: type) -> list[Any]:
        self.effort.spend(len(self._instances))
        fitting = [group for group in self._instances if is_a(group[0], cls)]
        return fitting[0] if sum(map(len, fitting)) == 1 else []

    def _passed(self, routine: Routine, name: str) -> Any:
        """A parameter's value as all its callers would give it now, or an outer function's variable."""
        key = routine, name
        if key not in self._arguments and self._callers_deep < _MOST_CALLERS:
            self._arguments[key] = UNREADABLE  # A function may be among its own callers.
            self._callers_deep += 1
            try:
                self._arguments[key] = self._find_passed(routine, name)
            finally:
                self._callers_deep -= 1
        return self._arguments.get(key, UNREADABLE)

    def _find_passed(self, routine: Routine, name: str) -> Any:
        function = self.functions.of(routine)
        if name in routine.code.co_freevars:
            outer = function.parent
            return self.value(self.functions.routine(outer), Expr(Op.LOCAL, name)) if outer else UNREADABLE
        found = UNREADABLE
        for caller, statement in self.functions.callers(routine):
            for callee, given in self.callees(caller, statement.value):
                if callee is not routine:
                    continue
                value = self.value(caller, given[name]) if name in given else _default(function, name)
                disagrees = found is not UNREADABLE and value is not found
                if value is UNREADABLE or disagrees:
                    return UNREADABLE
                found = value
        return found


def _positional_parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount]


def _default(function: Function, name: str) -> Any:
    live = function.live
    if live is None:
        return UNREADABLE
    last_first = reversed(_positional_parameters(function.code))
    defaults = dict(zip(last_first, reversed(live.__defaults__ or ()), strict=False))
    defaults.update(live.__kwdefaults__ or {})
    return defaults.get(name, UNREADABLE)
