"""The functions that can be found from the running calls and the live objects, and who names each. Imports no torch."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from leakcb.code.bytecode.decoding import decode, decoding_cost
from leakcb.code.bytecode.routine import VARIABLES, Does, Expr, Op, Routine, Site, Statement
from leakcb.code.effort import STATEMENT_COST, Effort
from leakcb.support import frames, signals, user_code

FunctionKey = tuple[str, int, str]
"""A function's file, first line and name; or for a variable, the first two of its function's and its own name."""
_LOOKUP_COST = 2
_MOST_WRAPPERS = 4
# A dict or a list with more entries than this holds data, and is no registry of functions.
_LARGEST_REGISTRY = 256
_class_table = vars(type)["__dict__"].__get__
_class_bases = vars(type)["__mro__"].__get__


def key_of(code: CodeType) -> FunctionKey:
    return code.co_filename, code.co_firstlineno, code.co_name


def global_key(name: str) -> FunctionKey:
    return "", 0, name


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with signals.suppress(ValueError):  # The variable is unbound.
            found[name] = cell.cell_contents
    return found


def users_namespaces() -> list[dict[str, Any]]:
    return [user_code.namespace(sys.modules.get(name)) for name in user_code.loaded_modules()[1]]


@dataclass(eq=False)
class Function:
    """A code object, with as much as is known of where it belongs."""

    code: CodeType
    number: int
    """Its place in the order in which the functions were found."""
    live: Any = None
    """The function object, if one was found."""
    cls: type | None = None
    parent: Function | None = None
    """The function, module or class body that defines it."""
    running: list[frames.Call] = field(default_factory=list)
    decorated: bool = False

    @property
    def name(self) -> str:
        return self.code.co_name

    @property
    def is_users(self) -> bool:
        return user_code.is_user_file(self.code.co_filename)

    @property
    def is_method(self) -> bool:
        if not self.code.co_argcount:
            return False
        if self.cls:
            return type(_class_table(self.cls).get(self.name)) is not staticmethod
        # A class that does not exist yet is known only as a body of code, which is neither a function nor a module.
        body = self.parent
        return body is not None and not body.code.co_flags & inspect.CO_OPTIMIZED and not body.name.startswith("<")

    @property
    def class_name(self) -> str:
        if self.cls:
            return str(vars(type)["__name__"].__get__(self.cls))
        return self.parent.name if self.parent and self.is_method else ""

    @property
    def namespace(self) -> dict[str, Any]:
        """Its globals."""
        if self.live:
            return self.live.__globals__  # type: ignore[no-any-return]
        if self.running:
            return self.running[0].namespace
        return self.parent.namespace if self.parent else {}

    def runs_in(self, loops: Iterable[frozenset[int]]) -> bool:
        """Whether a call of it is now on a line of one of these loops."""
        return any(call.line in loop for loop in loops for call in self.running)


def _function_attributes(value: object) -> dict[str, Any]:
    return vars(value) if type(value) is FunctionType else {}


class Functions:
    """It refers to the user's objects, so it must not outlive an inspection. Any question may raise `UnreadCodeError`.

    `attributes` gives an object's `__dict__`, in which a decorator leaves the function that it wraps.
    """

    def __init__(self, effort: Effort, attributes: Callable[[Any], dict[str, Any]] = _function_attributes) -> None:
        self.effort = effort
        self.by_key: dict[FunctionKey, Function] = {}
        self._attributes = attributes
        self._classes: set[int] = set()
        self._by_name: dict[str, list[Function]] = {}
        self._by_word: dict[str, list[Function]] = {}
        self._routines: dict[Function, Routine] = {}
        self._references: dict[Routine, list[tuple[Site, bool]]] = {}

    # Finding functions.

    def add(self, code: CodeType, live: FunctionType | None = None) -> Function:
        """With the functions that it defines."""
        key = key_of(code)
        function = self.by_key.get(key)
        if function is None:
            function = self.by_key[key] = Function(code, len(self.by_key))
            self._by_name.setdefault(code.co_name, []).append(function)
            for word in _words(code):
                self._by_word.setdefault(word, []).append(function)
            for inner in code.co_consts:
                if type(inner) is CodeType and key_of(inner) != key:
                    self.add(inner).parent = function
        function.live = function.live or live
        return function

    def add_calls(self, calls: Iterable[frames.Call]) -> None:
        self._references.clear()
        for call in calls:
            self.add(call.code).running.append(call)

    def add_objects(self, objects: Iterable[Any]) -> None:
        """The user's functions, classes and generators among them."""
        for obj in objects:
            if issubclass(type(obj), type):
                self.add_class(obj, libraries=False)
            elif type(obj) is FunctionType or type(obj) is functools._lru_cache_wrapper:
                self._add_decorated(obj, None, libraries=False)
            elif type(obj) is types.GeneratorType and user_code.is_user_file(obj.gi_code.co_filename):
                self.add(obj.gi_code)

    def add_namespaces(self, namespaces: Iterable[dict[str, Any]]) -> None:
        """Where there has been no walk: the globals, what their small containers hold, and what closures hold."""
        values = [value for namespace in namespaces for value in list(namespace.values())]
        for value in list(values):
            if type(value) in (dict, list, tuple) and len(value) <= _LARGEST_REGISTRY:
                values += value.values() if type(value) is dict else value
        self.add_objects([*values, *map(type, values)])
        # A decorator that does not use `functools.wraps` has the function only in its closure.
        wrappers = [each.live for each in self.by_key.values() if each.live]
        self.add_objects(value for wrapper in wrappers for value in closure_of(wrapper).values())

    def add_class(self, cls: type, *, libraries: bool) -> None:
        """`libraries` takes in the methods that it has from libraries too."""
        for base in _class_bases(cls):
            table = _class_table(base)
            if id(base) in self._classes or not (libraries or user_code.is_user_module(table.get("__module__"))):
                continue
            self._classes.add(id(base))
            self._references.clear()
            for value in list(table.values()):
                if type(value) is property:
                    self._add_decorated(value.fset, base, libraries=libraries)
                self._add_decorated(value, base, libraries=libraries)

    def _add_decorated(self, value: Any, cls: type | None, *, libraries: bool) -> None:
        for depth, each in enumerate(self.unwrapped(value)):
            if libraries or user_code.is_user_file(each.__code__.co_filename):
                function = self.add(each.__code__, each)
                function.cls = function.cls or cls
                function.decorated |= depth > 0

    def unwrapped(self, value: Any) -> list[FunctionType]:
        """A function, and those inside its decorators."""
        found = []
        for _ in range(_MOST_WRAPPERS):
            if type(value) in (staticmethod, classmethod):
                value = value.__func__
            elif type(value) is property:
                value = value.fget
            elif type(value) is functools.cached_property:
                value = value.func
            if type(value) is FunctionType:
                found.append(value)
            value = dict.get(self._attributes(value), "__wrapped__")
            if value is None:
                break
        return found

    # Questions that need no decoding.

    def of(self, routine: Routine) -> Function:
        self.effort.spend(_LOOKUP_COST)
        return self.add(routine.code)

    def named(self, name: str) -> list[Function]:
        return list(self._by_name.get(name, ()))

    def with_words(self, words: Iterable[str]) -> list[Function]:
        """The functions that have any of these names or strings, in the order in which they were found."""
        found = {function for word in words for function in self._by_word.get(word, ())}
        return sorted(found, key=lambda function: function.number)

    def with_outside_names(self, words: Iterable[str]) -> list[Function]:
        """The same, without those in which the word is only the name of a local variable."""
        words = set(words)
        return [each for each in self.with_words(words) if not words.isdisjoint(_outside_words(each.code))]

    def on_line(self, line: frames.Line) -> list[Function]:
        file, number = line
        in_file = (each for each in self.by_key.values() if each.code.co_filename == file)
        return [each for each in in_file if any(number == at for _, _, at in each.code.co_lines())]

    def words_like(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).fullmatch, self._by_word))

    def mentions(self, *words: str) -> bool:
        """Whether any code of the user's has one of these names or strings."""
        return any(function.is_users for function in self.with_words(words))

    def variable(self, code: CodeType, name: str) -> FunctionKey:
        """A local variable's key, which is the same in a function and in the closures that share the variable."""
        self.effort.spend(_LOOKUP_COST)
        function: Function | None = self.add(code)
        while function and name in function.code.co_freevars:
            function = function.parent
        return code.co_filename, function.code.co_firstlineno if function else -1, name

    # Questions that decode the functions concerned.

    def routine(self, function: Function, effort: Effort | None = None) -> Routine:
        if function not in self._routines:
            (effort or self.effort).spend(decoding_cost(function.code))
            self._routines[function] = decode(function.code)
        return self._routines[function]

    def mentioning(self, *words: str) -> list[Routine]:
        functions = self.with_words(words)
        self.effort.spend(1 + len(functions))
        return [self.routine(function) for function in functions]

    def stores(self, routine: Routine, place: Expr) -> list[Site]:
        """The assignments to one of the routine's variables, or to any attribute of this name."""
        code = routine.code
        if place.op is not Op.LOCAL:
            routines = self.mentioning(place.name)
        elif place.name in code.co_freevars + code.co_cellvars:
            variable = self.variable(code, place.name)
            routines = [
                each for each in self.mentioning(place.name) if self.variable(each.code, place.name) == variable
            ]
        else:
            routines = [routine]
        return [Site(each, statement) for each in routines for statement in each.stores(place)]

    def references(self, routine: Routine) -> list[tuple[Site, bool]]:
        """Where a routine is named, each with whether it is called there or only handed on."""
        if routine not in self._references:
            self._references[routine] = list(self._find_references(self.of(routine)))
        return self._references[routine]

    def callers(self, routine: Routine) -> list[Site]:
        return [site for site, called in self.references(routine) if called]

    def _find_references(self, function: Function) -> Iterator[tuple[Site, bool]]:
        if not function.name.startswith("<"):
            others = self.mentioning(function.name)
        else:  # Only the function that defines a lambda or a comprehension can refer to it.
            others = [self.routine(function.parent)] if function.parent else []
        for other in others:
            # Outside its class's body, a variable with a method's name is something else.
            needs_dot = function.is_method and self.of(other) is not function.parent
            statements = other.naming(function.name)
            self.effort.spend(STATEMENT_COST * len(statements))
            for statement in statements:
                value = statement.value
                if statement.does is Does.STORE and value.value is function.code:
                    continue  # This is its definition.
                called = statement.does is Does.CALL and _stands_for(value.parts[0], function.code, needs_dot)
                if called or any(_stands_for(node, function.code, needs_dot) for node in _handed_on(statement)):
                    yield Site(other, statement), called


def _words(code: CodeType) -> set[str]:
    """Its names and short strings, which tell without decoding whether it can concern a variable."""
    return {*code.co_varnames, *code.co_freevars, *code.co_cellvars, *_outside_words(code)}


def _outside_words(code: CodeType) -> set[str]:
    """Those that may name an attribute, a key or a global."""
    constants = list(code.co_consts)
    constants += [each for constant in code.co_consts if type(constant) is tuple for each in constant]
    strings = (each for each in constants if type(each) is str and each.isidentifier())
    return {*code.co_names, *strings}


def _stands_for(expr: Expr, code: CodeType, needs_dot: bool) -> bool:
    if needs_dot and expr.op in VARIABLES:
        return False
    return expr.value is code or (type(expr.value) is str and expr.value == code.co_name)


def _handed_on(statement: Statement) -> Iterator[Expr]:
    """The nodes that a statement passes or stores. Those inside another call belong to that call's statement."""
    values = statement.value.arguments if statement.does is Does.CALL else [statement.value]
    for value in values:
        yield from value.walk(lambda node: () if node.op is Op.CALL else node.parts)
