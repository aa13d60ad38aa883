"""The user's functions, found among the live objects: who calls each, and what its variables are now."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from leakcb.code.bytecode.decoding import decode, decoding_cost
from leakcb.code.bytecode.routine import Does, Expr, Op, Routine, Step
from leakcb.code.effort import Effort
from leakcb.code.values import UNREADABLE, CallValues, Method, Values, class_attribute, closure_of
from leakcb.heap import tree
from leakcb.heap.objects import Reader, is_a, of_class
from leakcb.heap.tree import Node
from leakcb.support import frames, user_code

FunctionKey = tuple[str, int, str]
"""A function's file, first line and name; or for a variable, the first two of its function's and its own name."""
GLOBALS: FunctionKey = ("", 0, "")
# What it costs to look at one action, and to look up one function, in units of effort.
ACTION_COST, _LOOKUP_COST = 4, 2
_MOST_WRAPPERS = 4
# An argument is followed back through this many callers.
_MOST_CALLERS = 3


def key_of(code: CodeType) -> FunctionKey:
    return code.co_filename, code.co_firstlineno, code.co_name


@dataclass
class Function:
    """A code object, with as much as is known of where it belongs."""

    code: CodeType
    number: int
    live: Any = None
    """The function object, if one was found."""
    cls: type | None = None
    parent: Function | None = None
    """The function, module or class body that defines it."""
    running: list[frames.Call] = field(default_factory=list)
    wrapped: bool = False


class CodeIndex:
    """It refers to the user's objects, so it must not outlive an inspection.

    Any question may raise `TooMuchCodeError`.
    """

    def __init__(self, reader: Reader, calls: Iterable[frames.Call], objects: Sequence[Any], effort: Effort) -> None:
        self.effort, self.values = effort, Values(reader, effort)
        self.functions: dict[FunctionKey, Function] = {}
        self._instances: list[Any] = []
        self._others: dict[int, dict[int, Any]] = {}
        """The user's objects by id, under the id of their class."""
        for obj in filter(tree.is_users, objects):
            self._others.setdefault(id(type(obj)), {})[id(obj)] = obj
        self._reader, self._read = reader, dict[FunctionKey, Routine]()
        self._classes: set[int] = set()
        self._named: dict[str, list[Function]] = {}
        self._by_word: dict[str, list[Function]] = {}
        self._asking = 0
        # These answers depend on the holder in focus.
        self._references: dict[Routine, list[tuple[Step, bool]]] = {}
        self._variables: dict[Routine, dict[str, Any]] = {}
        self._arguments: dict[tuple[Routine, str], Any] = {}
        self.add_calls(calls)
        for obj in objects:
            if is_a(obj, type):
                self._add_class(obj, libraries=False)
            elif type(obj) is types.FunctionType:
                self._add_wrapped(obj, None, libraries=False)
            elif type(obj) is types.GeneratorType and user_code.is_user_file(obj.gi_code.co_filename):
                self._add(obj.gi_code)

    def add_calls(self, calls: Iterable[frames.Call]) -> None:
        for call in calls:
            self._add(call.code).running.append(call)

    def _add_class(self, cls: type, *, libraries: bool) -> None:
        """`libraries` takes in the methods that it has from libraries too."""
        for base in of_class(cls, "__mro__"):
            if id(base) not in self._classes and (libraries or tree.is_users(base)):
                self._classes.add(id(base))
                for value in list(of_class(base, "__dict__").values()):
                    for each in (value.fget, value.fset) if type(value) is property else [value]:
                        self._add_wrapped(each, base, libraries=libraries)

    def function(self, routine: Routine) -> Function:
        self.effort.spend(_LOOKUP_COST)
        return self._add(routine.code)

    def routine(self, function: Function) -> Routine:
        if (key := key_of(function.code)) not in self._read:
            self.effort.spend(decoding_cost(function.code))
            self._read[key] = decode(function.code)
        return self._read[key]

    def named(self, name: str) -> list[Function]:
        return list(self._named.get(name, ()))

    def mentioning(self, names: Iterable[str]) -> list[Routine]:
        return [self.routine(each) for each in self.with_words(names)]

    def with_words(self, words: Iterable[str]) -> list[Function]:
        """The functions that have any of these names or strings, in the order in which they were found."""
        found = {each.number: each for word in words for each in self._by_word.get(word, ())}
        self.effort.spend(1 + len(found))
        return [found[number] for number in sorted(found)]

    def mentions(self, *names: str) -> bool:
        """Whether any code of the user's has one of these names."""
        functions = (each for name in names for each in self._by_word.get(name, ()))
        return any(user_code.is_user_file(each.code.co_filename) for each in functions)

    def variable(self, code: CodeType, name: str) -> FunctionKey:
        """The same for a function and the closures that share the variable."""
        self.effort.spend(_LOOKUP_COST)
        function: Function | None = self._add(code)
        while function and name in function.code.co_freevars:
            function = function.parent
        return (code.co_filename, function.code.co_firstlineno if function else -1, name)

    def stores(self, routine: Routine, place: Expr) -> list[Step]:
        """The assignments to a variable, or to any attribute of this name."""
        own = place.op is Op.LOCAL and place.value not in (*routine.code.co_freevars, *routine.code.co_cellvars)
        routines = [routine] if own else self.mentioning([place.value])
        if place.op is Op.LOCAL:
            variable = self.variable(routine.code, place.value)
            routines = [each for each in routines if self.variable(each.code, place.value) == variable]
        return [Step(each, action) for each in routines for action in each.stores(place.op, place.value)]

    def callees(self, routine: Routine, call: Expr) -> list[tuple[Routine, dict[str, Expr]]]:
        """What a call runs, with the expression that each parameter gets. Failing a live value, it goes by name."""
        target, instance = self.value(routine, call.parts[0]), call.receiver or Expr(Op.UNKNOWN)
        if type(target) is CodeType:
            found = [(self._add(target), False)]
        elif target is UNREADABLE:
            named = self.named(call.callee)
            found = [(each, is_method(each)) for each in named if is_method(each) <= bool(call.receiver)]
        else:
            if type(target) is Method:
                target, bound = target.function, True
            elif bound := type(target) is not types.FunctionType:
                cls, name = (target, "__init__") if is_a(target, type) else (type(target), "__call__")
                instance = Expr(Op.UNKNOWN) if is_a(target, type) else call.parts[0]
                forward = class_attribute(cls, "forward") if name == "__call__" else UNREADABLE
                target = class_attribute(cls, name) if forward is UNREADABLE else forward
            found = [(self._add(each.__code__, each), bound) for each in self._unwrapped(target)[-1:]]
        positional = call.parts[1 : len(call.parts) - len(call.value)]
        keywords = dict(zip(call.value, call.parts[1 + len(positional) :], strict=False))
        results = []
        self.effort.spend(ACTION_COST * len(found))
        for function, bound in found:
            names = function.code.co_varnames[: function.code.co_argcount]
            given = dict(zip(names, [instance] * bound + list(positional), strict=False))
            results.append((self.routine(function), {**given, **keywords}))
        return results

    def references(self, routine: Routine) -> list[tuple[Step, bool]]:
        """Where a routine is named, each with whether it is called there or only handed on."""
        if routine not in self._references:
            self._references[routine] = list(self._find_references(routine))
        return self._references[routine]

    def _find_references(self, routine: Routine) -> Iterator[tuple[Step, bool]]:
        function = self.function(routine)
        code, parent = routine.code, function.parent
        anonymous = code.co_name.startswith("<")
        for other in ([self.routine(parent)] if parent else []) if anonymous else self.mentioning([code.co_name]):
            # Outside its class's body, a variable with a method's name is something else.
            needs_dot = is_method(function) and self.function(other) is not parent
            actions = other.actions if anonymous else other.naming(code.co_name)
            self.effort.spend(ACTION_COST * len(actions))
            for action in actions:
                if action.does is Does.STORE and action.value.value is code:
                    continue  # This is its definition.
                value = action.value
                called = action.does is Does.CALL and _stands_for(value.parts[0], code, needs_dot)
                direct = value.parts[1:] if action.does is Does.CALL else [value]
                handed = (node for each in direct for node in _outside_calls(each))
                if called or any(_stands_for(node, code, needs_dot) for node in handed):
                    yield Step(other, action), called

    def value(self, routine: Routine, expr: Expr) -> Any:
        return self.values.of(expr, self.scope(routine))

    def focus_on(self, nodes: Sequence[Node]) -> None:
        """Take `self` to be an object on the way to this holder, wherever its class fits."""
        self._instances = [node.example for node in nodes[:-1]] + [nodes[0].owner, nodes[-1].owner, nodes[-1].example]
        self._references, self._variables, self._arguments = {}, {}, {}
        # A library's own methods are what adds to its objects and takes from them.
        for node in nodes[-3:]:
            for obj in (node.owner, node.example):
                if obj is not None and not is_a(obj, type):
                    self._add_class(type(obj), libraries=not tree.is_users(node.owner) or obj is node.example)

    def scope(self, routine: Routine) -> CallValues:
        # A scope refers to the index, so keeping it here would make a cycle that keeps the user's objects alive.
        function = self.function(routine)
        if routine not in self._variables:
            self._variables[routine] = self._known_variables(routine, function)
        passed = functools.partial(self._passed, routine)
        return CallValues(routine, self._variables[routine], self._namespace(function), passed)

    def _known_variables(self, routine: Routine, function: Function) -> dict[str, Any]:
        variables = closure_of(function.live) if function.live else {}
        if function.cls and is_method(function):
            selves = [each for each in self._instances if is_a(each, function.cls)]
            if not selves:  # Off the holder's path, a class's only instance will do.
                selves = self._only_instance(function.cls)
            variables |= dict(zip(routine.parameters, selves[-1:], strict=False))
        for call in function.running[-1:]:
            variables |= dict(call.variables)
        return variables

    def _only_instance(self, cls: type) -> list[Any]:
        self.effort.spend(len(self._others))
        kinds = [each for each in self._others.values() if is_a(next(iter(each.values())), cls)]
        return list(kinds[0].values()) if sum(map(len, kinds)) == 1 else []

    def _passed(self, routine: Routine, name: str) -> Any:
        """A parameter's value as its one caller would give it now, or an outer function's variable."""
        if (routine, name) not in self._arguments and self._asking < _MOST_CALLERS:
            self._arguments[routine, name] = UNREADABLE  # A function may be among its own callers.
            self._asking += 1
            try:
                self._arguments[routine, name] = self._find_passed(routine, name)
            finally:
                self._asking -= 1
        return self._arguments.get((routine, name), UNREADABLE)

    def _find_passed(self, routine: Routine, name: str) -> Any:
        function, found = self.function(routine), []
        if name in routine.code.co_freevars:
            outer = function.parent
            return self.value(self.routine(outer), Expr(Op.LOCAL, name)) if outer else UNREADABLE
        for (caller, action), called in self.references(routine):
            for callee, given in self.callees(caller, action.value) if called else ():
                if callee is routine:
                    found.append(self.value(caller, given[name]) if name in given else _default(function, name))
                    if found[-1] is UNREADABLE or found[-1] is not found[0]:
                        return UNREADABLE
        return found[0] if found else UNREADABLE

    def _namespace(self, function: Function | None) -> dict[str, Any]:
        while function and not function.live and not function.running:
            function = function.parent
        return {} if not function else function.live.__globals__ if function.live else function.running[0].namespace

    def _add_wrapped(self, value: Any, cls: type | None, *, libraries: bool) -> None:
        for depth, each in enumerate(self._unwrapped(value)):
            if libraries or user_code.is_user_file(each.__code__.co_filename):
                function = self._add(each.__code__, each)
                function.cls, function.wrapped = function.cls or cls, function.wrapped or depth > 0

    def _unwrapped(self, value: Any) -> list[types.FunctionType]:
        """A function, and those inside its decorators."""
        found = []
        for _ in range(_MOST_WRAPPERS):
            value = value.__func__ if type(value) in (staticmethod, classmethod) else value
            found += [value] if type(value) is types.FunctionType else []
            if (value := dict.get(self._reader.variables(value), "__wrapped__")) is None:
                break
        return found

    def _add(self, code: CodeType, live: types.FunctionType | None = None) -> Function:
        if (function := self.functions.get(key := key_of(code))) is None:
            function = self.functions[key] = Function(code, len(self.functions))
            for word in _words(code):
                self._by_word.setdefault(word, []).append(function)
            self._named.setdefault(code.co_name, []).append(function)
            for inner in code.co_consts:
                if type(inner) is CodeType and key_of(inner) != key:
                    self._add(inner).parent = function
        function.live = function.live or live
        return function


def is_method(function: Function) -> bool:
    """A class that has no instance yet is known only as a body of code, which is neither a function nor a module."""
    code, parent = function.code, function.parent
    if function.cls:
        return code.co_argcount > 0 and type(of_class(function.cls, "__dict__").get(code.co_name)) is not staticmethod
    in_class = parent and not parent.code.co_flags & inspect.CO_OPTIMIZED and not parent.code.co_name.startswith("<")
    return bool(in_class and code.co_argcount)


def _words(code: CodeType) -> set[str]:
    """Its names and short strings, which tell without decoding whether it can concern a variable."""
    strings = [each for value in code.co_consts for each in (value if type(value) is tuple else [value])]
    strings = [each for each in strings if type(each) is str and each.isidentifier()]
    return {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars, *strings}


def _stands_for(expr: Expr, code: CodeType, needs_dot: bool) -> bool:
    if needs_dot and expr.op in (Op.LOCAL, Op.GLOBAL):
        return False
    return expr.value is code or expr.name == code.co_name or (type(expr.value) is str and expr.value == code.co_name)


def _outside_calls(expr: Expr) -> Iterator[Expr]:
    """A call's own parts belong to its action."""
    if expr.op is not Op.CALL:
        yield expr
        for part in expr.parts:
            yield from _outside_calls(part)


def _default(function: Function, name: str) -> Any:
    if function.live is None:
        return UNREADABLE
    names = function.code.co_varnames[: function.code.co_argcount][::-1]
    defaults = dict(zip(names, (function.live.__defaults__ or ())[::-1], strict=False))
    return {**defaults, **(function.live.__kwdefaults__ or {})}.get(name, UNREADABLE)
