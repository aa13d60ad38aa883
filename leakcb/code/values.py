"""Works out an expression's present value from live objects, without running any code of the user's.

Properties and small methods are followed by reading their bytecode, so `len(self)` and `trainer.global_step` work.
"""

from __future__ import annotations

import builtins
import operator
import time
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from leakcb.code.bytecode.decoding import count_instructions, decode
from leakcb.code.bytecode.routine import Does, Expr, Op, Routine
from leakcb.code.effort import STATEMENT_COST, Effort
from leakcb.code.functions import closure_of
from leakcb.heap import objects
from leakcb.heap.objects import Reader, is_a, of_class
from leakcb.support import torch_private, user_code

UNREADABLE: Any = object()
# This many nodes are visited for one value at most. Lightning's `global_step` takes about sixty.
_MOST_NODES = 400
_MOST_DEPTH = 96
# A longer function is not followed.
_MOST_INSTRUCTIONS = 120
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_PURE = (min, max, abs, int, float, round, bool, time.time, time.monotonic, time.perf_counter)
_TENSOR_METHODS = ("size", "numel", "nelement", "element_size")
_MODULE_TABLES = ("_modules", "_buffers", "_parameters")


class _UnreadableError(Exception):
    """The value cannot be had without running code."""


class Method(NamedTuple):
    """A function, with the object that it is bound to."""

    function: types.FunctionType
    instance: object


@dataclass
class CallValues:
    """What is known of one call of a routine. `parameter` is asked for an argument that `variables` lacks."""

    routine: Routine
    variables: Mapping[str, Any]
    namespace: Mapping[str, Any]
    parameter: Callable[[str], Any] = lambda _: UNREADABLE


def class_attribute(cls: type, name: str) -> Any:
    tables = (of_class(base, "__dict__") for base in of_class(cls, "__mro__"))
    return next((table[name] for table in tables if name in table), UNREADABLE)


def as_number(value: Any) -> float | None:
    """Of tensors, only a whole number on the host is read: it is a counter, and reading it waits for no device."""
    if type(value) in (int, float, bool):
        return value  # type: ignore[no-any-return]
    if is_a(value, (np.integer, np.floating)):
        return value.item()  # type: ignore[no-any-return]
    if type(value) is torch.Tensor:
        with torch_private.no_torch_function():
            if value.is_cpu and value.numel() == 1 and value.dtype in (torch.int32, torch.int64):
                return value.item()
    return None


def shape_of(value: Any) -> tuple[int, ...]:
    """That of a tensor, an array or a text. Anything else has none."""
    if type(value) in (str, bytes, bytearray):
        return (len(value),)
    if not is_a(value, (torch.Tensor, np.ndarray)):
        return ()
    with torch_private.no_torch_function():
        if is_a(value, torch.Tensor) and value.is_nested:
            return ()
        return tuple(_descriptor(value, "shape"))


def _descriptor(value: Any, name: str) -> Any:
    """Goes past whatever a subclass of a tensor or an array has put in its place."""
    return getattr(torch.Tensor if is_a(value, torch.Tensor) else np.ndarray, name).__get__(value)


def _on_numbers(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    numbers = [as_number(each) for each in values]
    return UNREADABLE if None in numbers else function(*numbers)


class Values:
    """It keeps classes alive, as its reader does, so it must not outlive an inspection or a traced line."""

    def __init__(self, reader: Reader, effort: Effort) -> None:
        self._reader = reader
        self._effort = effort
        self._nodes_left = 0
        self._depth = 0

    def of(self, expr: Expr, scope: CallValues) -> Any:
        """The value, or `UNREADABLE`."""
        if not self._depth:
            self._nodes_left = _MOST_NODES
        try:
            return self._value(expr, scope)
        except (_UnreadableError, ArithmeticError, LookupError, TypeError, ValueError, AttributeError, RuntimeError):
            return UNREADABLE

    def truth(self, expr: Expr, scope: CallValues) -> bool | None:
        value = self.of(expr, scope)
        return None if value is UNREADABLE else self._truth(value)

    def _truth(self, value: Any) -> bool | None:
        if value is None or type(value) is str:
            return bool(value)
        if (number := as_number(value)) is not None:
            return bool(number)
        layout = self._reader.layout(value)
        if layout.container:
            return objects.length(value, layout) > 0
        special = any(class_attribute(type(value), name) is not UNREADABLE for name in ("__bool__", "__len__"))
        return None if special else True

    def _value(self, expr: Expr, scope: CallValues) -> Any:
        self._effort.spend(STATEMENT_COST)
        self._nodes_left -= 1
        if self._nodes_left < 0 or self._depth > _MOST_DEPTH:
            raise _UnreadableError
        self._depth += 1
        try:
            value = self._evaluate(expr, scope)
        finally:
            self._depth -= 1
        if value is UNREADABLE:
            raise _UnreadableError
        return value

    def _evaluate(self, expr: Expr, scope: CallValues) -> Any:
        if expr.op is Op.CONSTANT:
            return expr.value
        if expr.op is Op.LOCAL:
            return self._local(expr, scope)
        if expr.op is Op.GLOBAL:
            return scope.namespace.get(expr.value, vars(builtins).get(expr.value, UNREADABLE))
        if expr.op is Op.CALL:
            return self._call(expr, scope)
        if expr.op is Op.EITHER:
            # In `a or b` and `a if a else b`, the usual forms of a default, the value is the one that is set.
            values = (self.of(part, scope) for part in expr.parts)
            known = [value for value in values if value is not UNREADABLE]
            return next(filter(self._truth, known), known[-1]) if known else UNREADABLE
        if expr.op in (Op.UNKNOWN, Op.RAISES, Op.SLICE, Op.COLLECTION):
            return UNREADABLE
        operands = [self._value(part, scope) for part in expr.parts]
        first = operands[0]
        if expr.op is Op.ATTRIBUTE:
            return self._attribute(first, expr.name)
        if expr.op is Op.ITEM:
            return self._item(first, operands[1])
        if expr.op is Op.FIELD:
            return self._item(first, expr.value)
        if expr.op is Op.ELEMENT:
            return self.oldest(first)
        if expr.op is Op.UNARY and expr.operator == "not":
            truth = self._truth(first)
            return UNREADABLE if truth is None else not truth
        if expr.op is Op.UNARY:
            return _on_numbers(operator.neg, operands)
        if expr.operator in ("is", "is not"):
            return (first is operands[1]) == (expr.operator == "is")
        if expr.op is Op.COMPARISON and all(type(each) is str for each in operands):
            return _OPERATORS[expr.operator](*operands)
        return _on_numbers(_OPERATORS[expr.operator], operands)

    def oldest(self, container: Any) -> Any:
        """The first element or key, which is the one that a window drops next."""
        base = self._reader.layout(container).container
        # One call makes the iterator and uses it, so no other thread can change the container in between.
        return next(map(next, map(base.__iter__, [container])), UNREADABLE) if base else UNREADABLE

    def _local(self, variable: Expr, scope: CallValues) -> Any:
        name = variable.name
        if name in scope.variables:
            return scope.variables[name]
        if name in scope.routine.parameters or name in scope.routine.code.co_freevars:
            return scope.parameter(name)
        definition = scope.routine.definition(variable)
        return self._value(definition, scope) if definition else UNREADABLE

    def _attribute(self, obj: Any, name: str) -> Any:
        if is_a(obj, types.ModuleType):
            return user_code.namespace(obj).get(name, UNREADABLE)
        if is_a(obj, (torch.Tensor, np.ndarray)) and name in ("shape", "nbytes"):
            with torch_private.no_torch_function():
                return shape_of(obj) if name == "shape" else _descriptor(obj, name)
        found = class_attribute(obj if is_a(obj, type) else type(obj), name)
        unbound = found.__func__ if type(found) is staticmethod else found
        if is_a(obj, type):
            return unbound
        if type(found) is property:
            return self._run(found.fget, [obj])
        if type(found) is types.MemberDescriptorType:
            return found.__get__(obj)
        own = self._reader.variables(obj)
        tables: list[Any] = [own, *(dict.get(own, table) for table in _MODULE_TABLES), obj]
        for table in tables:  # The last is for settings in a dict whose keys are read as attributes.
            if is_a(table, dict) and dict.__contains__(table, name):
                return dict.__getitem__(table, name)
        return Method(found, obj) if type(found) is types.FunctionType else unbound

    def _item(self, container: Any, key: Any) -> Any:
        base = self._reader.layout(container).container
        if type(key) not in (int, str) or base in (None, set, frozenset):
            return UNREADABLE
        return dict.get(container, key, UNREADABLE) if base is dict else base.__getitem__(container, key)

    def _call(self, call: Expr, scope: CallValues) -> Any:
        if call.value:  # It has keyword arguments.
            return UNREADABLE
        receiver = self._value(call.receiver, scope) if call.receiver else None
        arguments = [self._value(part, scope) for part in call.arguments]
        if is_a(receiver, torch.Tensor):
            if call.callee in _TENSOR_METHODS and all(type(each) is int for each in arguments):
                with torch_private.no_torch_function():
                    return getattr(torch.Tensor, call.callee)(receiver, *arguments)
            return _on_numbers(int, [receiver]) if call.callee == "item" else UNREADABLE
        if is_a(receiver, dict) and call.callee == "get":
            found = self._item(receiver, arguments[0])
            default = arguments[1] if len(arguments) > 1 else None
            return default if found is UNREADABLE else found
        function = self._value(call.parts[0], scope)
        if function is len:
            return self._length(arguments[0])
        if function is getattr and type(arguments[1]) is str:
            found = self._attribute(arguments[0], arguments[1])
            return arguments[2] if found is UNREADABLE else found
        if any(function is each for each in _PURE):
            return _on_numbers(function, arguments)
        if type(function) is Method:
            return self._run(function.function, [function.instance, *arguments])
        return self._run(function, arguments)

    def _length(self, obj: Any) -> Any:
        if is_a(obj, (torch.Tensor, np.ndarray)):
            return self._attribute(obj, "shape")[0]
        method = class_attribute(type(obj), "__len__")
        if type(method) is types.FunctionType:
            return self._run(method, [obj])
        base = self._reader.layout(obj).container
        if base:
            return base.__len__(obj)
        return len(obj) if type(obj) in (str, bytes, bytearray) else UNREADABLE

    def _run(self, function: Any, arguments: Sequence[Any]) -> Any:
        """The value of the first `return` that no readable test rules out."""
        if type(function) is not types.FunctionType or count_instructions(function.__code__) > _MOST_INSTRUCTIONS:
            return UNREADABLE
        routine = decode(function.__code__)
        given = dict(zip(routine.parameters, arguments, strict=False))
        scope = CallValues(routine, {**closure_of(function), **given}, function.__globals__)
        for result in routine.doing(Does.RETURN):
            tests = (each for each in result.conditions if each.necessary)
            if all(self.truth(each.test, scope) in (None, each.needed) for each in tests):
                return self._value(result.value, scope)
        return UNREADABLE
