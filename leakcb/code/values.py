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
from leakcb.code.effort import Effort
from leakcb.heap import objects
from leakcb.heap.objects import Reader, is_a, of_class
from leakcb.support import torch_private, user_code

UNREADABLE: Any = object()
# This many nodes are visited for one value at most. Lightning's `global_step` takes about sixty.
_MOST_NODES, _MOST_DEPTH = 400, 12
_NODE_COST = 4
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


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable is unbound.
            continue
    return found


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
        is_tensor = is_a(value, torch.Tensor)
        return () if is_tensor and value.is_nested else tuple(_descriptor(value, "shape"))


def _descriptor(value: Any, name: str) -> Any:
    """Goes past whatever a subclass of a tensor or an array has put in its place."""
    return getattr(torch.Tensor if is_a(value, torch.Tensor) else np.ndarray, name).__get__(value)


class Values:
    """It keeps classes alive, as its reader does, so it must not outlive an inspection or a traced line."""

    def __init__(self, reader: Reader, effort: Effort) -> None:
        self._reader, self._effort = reader, effort
        self._nodes_left = self._depth = 0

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
        shape = self._reader.shape(value)
        if value is None or type(value) is str or as_number(value) is not None:
            return bool(as_number(value) or (type(value) is str and value))
        if shape.container:
            return objects.length(value, shape) > 0
        special = any(class_attribute(type(value), name) is not UNREADABLE for name in ("__bool__", "__len__"))
        return None if special else True

    def _value(self, expr: Expr, scope: CallValues) -> Any:
        self._effort.spend(_NODE_COST)
        self._nodes_left -= 1
        if self._nodes_left < 0 or self._depth > 8 * _MOST_DEPTH:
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
            return self._local(expr.value, scope)
        if expr.op is Op.GLOBAL:
            return scope.namespace.get(expr.value, vars(builtins).get(expr.value, UNREADABLE))
        if expr.op is Op.CALL:
            return self._call(expr, scope)
        if expr.op is Op.EITHER:
            # In `a or b` and `a if a else b`, the usual forms of a default, the value is the one that is set.
            known = [value for part in expr.parts if (value := self.of(part, scope)) is not UNREADABLE]
            return next((value for value in known if self._truth(value)), known[-1] if known else UNREADABLE)
        if expr.op in (Op.UNKNOWN, Op.RAISES, Op.SLICE, Op.COLLECTION):
            return UNREADABLE
        first, *rest = (self._value(part, scope) for part in expr.parts)
        if expr.op is Op.ATTRIBUTE:
            return self._attribute(first, expr.value)
        if expr.op in (Op.ITEM, Op.FIELD):
            return self._item(first, rest[0] if rest else expr.value)
        if expr.op is Op.ELEMENT:
            return self.oldest(first)
        if expr.value == "not":
            return UNREADABLE if (truth := self._truth(first)) is None else not truth
        if expr.value in ("is", "is not"):
            return (first is rest[0]) == (expr.value == "is")
        if expr.op is Op.COMPARISON and type(first) is str and type(rest[0]) is str:
            return _OPERATORS[expr.value](first, rest[0])
        numbers = [as_number(each) for each in ([first, *rest] if rest else [0, first])]
        return UNREADABLE if None in numbers else _OPERATORS[expr.value](*numbers)

    def oldest(self, container: Any) -> Any:
        """The first element or key, which is the one that a window drops next."""
        base = self._reader.shape(container).container
        # One call makes the iterator and uses it, so no other thread can change the container in between.
        return next(map(next, map(base.__iter__, [container])), UNREADABLE) if base else UNREADABLE

    def _local(self, name: str, scope: CallValues) -> Any:
        if name in scope.variables:
            return scope.variables[name]
        if name in scope.routine.parameters or name in scope.routine.code.co_freevars:
            return scope.parameter(name)
        stores = scope.routine.stores(Op.LOCAL, name)
        return self._value(stores[0].value, scope) if len(stores) == 1 else UNREADABLE

    def _attribute(self, obj: Any, name: str) -> Any:
        if is_a(obj, types.ModuleType):
            return user_code.namespace(obj).get(name, UNREADABLE)
        if is_a(obj, (torch.Tensor, np.ndarray)) and name in ("shape", "nbytes"):
            with torch_private.no_torch_function():
                return shape_of(obj) if name == "shape" else _descriptor(obj, name)
        found = class_attribute(obj if is_a(obj, type) else type(obj), name)
        if is_a(obj, type):
            return found.__func__ if type(found) is staticmethod else found
        if type(found) is property:
            return self._run(found.fget, [obj])
        if type(found) is types.MemberDescriptorType:
            return found.__get__(obj)
        own = self._reader.variables(obj)
        tables: list[Any] = [own, *(dict.get(own, table) for table in _MODULE_TABLES), obj]
        for table in tables:  # The last is for settings in a dict whose keys are read as attributes.
            if is_a(table, dict) and dict.__contains__(table, name):
                return dict.__getitem__(table, name)
        if type(found) is types.FunctionType:
            return Method(found, obj)
        return found.__func__ if type(found) is staticmethod else found

    def _item(self, container: Any, key: Any) -> Any:
        base = self._reader.shape(container).container
        if type(key) not in (int, str) or base in (None, set, frozenset):
            return UNREADABLE
        return dict.get(container, key, UNREADABLE) if base is dict else base.__getitem__(container, key)

    def _call(self, call: Expr, scope: CallValues) -> Any:
        if call.value:
            return UNREADABLE
        receiver = self._value(call.receiver, scope) if call.receiver else None
        arguments = [self._value(part, scope) for part in call.parts[1:]]
        if is_a(receiver, torch.Tensor):
            if call.callee in _TENSOR_METHODS and all(type(each) is int for each in arguments):
                with torch_private.no_torch_function():
                    return getattr(torch.Tensor, call.callee)(receiver, *arguments)
            return as_number(receiver) if call.callee == "item" and as_number(receiver) is not None else UNREADABLE
        if is_a(receiver, dict) and call.callee == "get":
            found = self._item(receiver, arguments[0])
            return [*arguments, None][1] if found is UNREADABLE else found
        function = self._value(call.parts[0], scope)
        if function is len:
            return self._length(arguments[0])
        if function is getattr and type(arguments[1]) is str:
            found = self._attribute(arguments[0], arguments[1])
            return arguments[2] if found is UNREADABLE else found
        if any(function is each for each in _PURE):
            numbers = [as_number(each) for each in arguments]
            return UNREADABLE if None in numbers else function(*numbers)
        if type(function) is Method:
            return self._run(function.function, [function.instance, *arguments])
        return self._run(function, arguments)

    def _length(self, obj: Any) -> Any:
        if is_a(obj, (torch.Tensor, np.ndarray)):
            return self._attribute(obj, "shape")[0]
        method = class_attribute(type(obj), "__len__")
        base = self._reader.shape(obj).container or (type(obj) if type(obj) in (str, bytes, bytearray) else None)
        return base.__len__(obj) if base and type(method) is not types.FunctionType else self._run(method, [obj])

    def _run(self, function: Any, arguments: Sequence[Any]) -> Any:
        """The value of the first `return` that no readable test rules out."""
        if type(function) is not types.FunctionType or count_instructions(function.__code__) > _MOST_INSTRUCTIONS:
            return UNREADABLE
        routine = decode(function.__code__)
        given = dict(zip(routine.parameters, arguments, strict=False))
        scope = CallValues(routine, {**closure_of(function), **given}, function.__globals__)
        for action in routine.doing(Does.RETURN):
            tests = (each for each in action.conditions if each.necessary)
            if all(self.truth(each.test, scope) in (None, each.needed) for each in tests):
                return self._value(action.value, scope)
        return UNREADABLE
