"""Finds the tests in the code that could stop a holder's growth. Whether one will is for `bounds.py` to measure."""

from __future__ import annotations

import enum
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from types import CodeType

from leakcb.code.aliases import Aliases
from leakcb.code.bytecode.routine import Condition, Does, Expr, Op, Routine, Step
from leakcb.code.call_paths import CallPath, CallPaths, Test, tests_of
from leakcb.code.code_index import ACTION_COST, CodeIndex
from leakcb.code.uses import Effect, Use, UseFinder
from leakcb.heap.objects import is_a
from leakcb.support import user_code
from leakcb.support.frames import Line

_ORDERS = ("<", "<=", ">", ">=", "==", "!=")
_SIZES = ("len", "size", "numel", "nelement", "shape", "nbytes")
_NOTHING = Expr(Op.UNKNOWN)
# A flag, a helper or a definition is followed this far from the test that uses it.
_MOST_HOPS = 3


class Form(enum.Enum):
    """How a limit's two operands are to be read."""

    LENGTH = enum.auto()
    """The holder may have as many items as the right one says."""
    SIZE = enum.auto()
    """The left one is some measure of the holder, which is compared with the right one."""
    COUNT = enum.auto()
    """Any two numbers that are compared."""
    OLDEST = enum.auto()
    """The left one is a key that is removed, and the right one the holder, whose first key it must reach."""
    PERIOD = enum.auto()
    """The left one modulo the right one."""


@dataclass(frozen=True, eq=False)
class Limit:
    """Two operands in one routine. It refers to code alone, so it may be kept between inspections."""

    form: Form
    routine: Routine
    line: int
    left: Expr
    right: Expr
    counts: bool = False
    """Whether the code steps one of the operands up or down."""

    @property
    def key(self) -> Hashable:
        """The same whenever the code is read."""
        return self.form, self.routine.code.co_filename, self.line, *sorted(self.left.names() | self.right.names())

    @property
    def measures(self) -> bool:
        return self.form in (Form.LENGTH, Form.SIZE)


class LimitFinder:
    """Starts from what the code does with the holder, and follows the values and flags that decide it."""

    def __init__(self, index: CodeIndex, aliases: Aliases, uses: UseFinder, ran: Container[Line]) -> None:
        self._index, self._aliases, self._uses = index, aliases, uses
        # A flag may be set through any object, and not only through one on the holder's path.
        self._call_paths = CallPaths(index, concerns=lambda *_: True, ran=ran)

    def measuring(self, routines: list[Routine]) -> Iterator[tuple[Step, Limit]]:
        """Every comparison of the holder's size, whatever is done with its outcome."""
        for routine in routines:
            for action in routine.actions:
                for node in action.value.walk() if action.does is not Does.ITERATE else ():
                    if node.op is not Op.COMPARISON or not any(self._measures(routine, each) for each in node.parts):
                        continue
                    limit = self._compared(routine, action.line, node)
                    if limit and limit.measures:
                        yield Step(routine, action), limit

    def on_growth(self, use: Use, call_path: CallPath) -> list[Limit]:
        """The loop's own end limits the run, and not what it keeps. A period only thins the growth out."""
        tests = [test for test in call_path if not test.condition.ends_loop]
        found = [each for test in tests for each in self._in_test(test, _MOST_HOPS, wraps=True)]
        # Two values that are equal at every step of growth, as in `if get_rank() == 0`, do not approach each other.
        equal = [test.condition.test.parts for test in tests if _needs_equality(test.condition)]
        found = [each for each in found if each.form is not Form.COUNT or (each.left, each.right) not in equal]
        if use.subject.op is Op.ITEM and use.step.action.target is use.subject:
            found += self._in_value(
                use.step.routine, use.step.action.line, use.subject.parts[1], _MOST_HOPS, wraps=True
            )
        found += self._in_stored_value(use.step) if use.step.action.does is Does.STORE else ()
        return [each for each in found if each.form is not Form.PERIOD]

    def _in_stored_value(self, store: Step) -> Iterator[Limit]:
        """The tests that choose between a longer value and a cut one, here or in a helper."""
        routine, value = store.routine, store.action.value
        choices = (
            [Step(routine, each) for each in routine.stores(Op.LOCAL, value.value)] if value.op is Op.LOCAL else []
        )
        for callee, _ in self._index.callees(routine, value)[:2] if value.op is Op.CALL else ():
            if user_code.is_user_file(callee.code.co_filename):
                choices += [Step(callee, each) for each in callee.doing(Does.RETURN)]
        for choice in choices if len(choices) > 1 else ():
            if any(node.op is Op.SLICE for node in choice.action.value.walk()):
                tests = (test for test in tests_of(choice) if not test.condition.ends_loop)
                yield from (each for test in tests for each in self._in_test(test, 1, wraps=False))

    def on_removal(self, use: Use, call_path: CallPath) -> list[Limit]:
        found = [each for test in call_path for each in self._in_test(test, _MOST_HOPS, wraps=False)]
        (routine, action), call = use.step, use.step.action.value
        if use.effect is Effect.TRIMS:
            return found + list(self._kept(use))
        key = call.parts[1] if call.parts[1:] and (call.op is Op.ITEM or call.callee in ("pop", "discard")) else None
        if use.effect is Effect.SHRINKS and key and any(each.value == "-" for each in self._expanded(routine, key)):
            found.append(Limit(Form.OLDEST, routine, action.line, key, call.receiver or call.parts[0], counts=True))
        return found

    def _kept(self, use: Use) -> Iterator[Limit]:
        """The limit in a slice, a selection or a filter."""
        (routine, action), deleting = use.step, use.step.action.does is Does.DELETE
        emptied = not deleting and not any(self._uses.derives(routine, action.value))
        whole = [use.subject] if deleting or emptied else list(self._uses.derives(routine, action.value))
        for node in (node for each in whole for node in each.walk()):
            if node.op is Op.SLICE:
                start, end = (None if each.op is Op.CONSTANT and each.value is None else each for each in node.parts)
                edge = start or end
                negative = edge is not None and (edge.op is Op.UNARY or (type(edge.value) is int and edge.value < 0))
                # `x[-n:]` and `x[:n]` keep n elements. `x[n:]` drops n, which says nothing of the size.
                if edge and not (start and end) and (negative == bool(start)) != (deleting or emptied):
                    yield Limit(Form.LENGTH, routine, action.line, _NOTHING, edge)
            elif node.callee in ("nlargest", "nsmallest", "sample", "topk") and node.parts[1:]:
                count = node.parts[1] if node.callee.startswith("n") else node.parts[-1]
                yield Limit(Form.LENGTH, routine, action.line, _NOTHING, count)
            elif type(node.value) is CodeType or node.value == "comprehension":
                inner = self._index.routine(self._index.function(Routine(node.value))) if node.parts == () else routine
                for test in inner.doing(Does.TEST):
                    if inner is not routine or (test.loops and action.line <= test.line <= max(test.loops[0])):
                        yield from self._in_value(inner, test.line, test.value, 1, wraps=False)

    def _in_test(self, test: Test, hops: int, *, wraps: bool) -> Iterator[Limit]:
        self._index.effort.spend(ACTION_COST)
        expr = test.condition.test
        # In `if step % 10 == 0` the remainder is a period, though in `index = step % 10` it may wrap a ring.
        direct = [expr, *expr.parts] if expr.op in (Op.COMPARISON, Op.UNARY) else [expr]
        if periods := [each for each in direct if each.op is Op.ARITHMETIC and each.value == "%"]:
            yield Limit(Form.PERIOD, test.routine, test.condition.line, periods[0].parts[0], periods[0].parts[1])
        elif expr.name and self._is_counter(test.routine, expr):  # `if remaining:`
            yield Limit(Form.COUNT, test.routine, test.condition.line, expr, Expr(Op.CONSTANT, 0), counts=True)
        else:
            yield from self._in_value(test.routine, test.condition.line, expr, hops, wraps=wraps)

    def _in_value(self, routine: Routine, line: int, expr: Expr, hops: int, *, wraps: bool) -> Iterator[Limit]:
        """With `wraps`, a remainder is taken for the index of a ring."""
        self._index.effort.spend(ACTION_COST)
        op, parts = expr.op, expr.parts
        if op is Op.ARITHMETIC and expr.value in ("%", "%=") and type(parts[0].value) is not bytes:
            if not (parts[0].op is Op.CONSTANT and type(parts[0].value) is str):
                yield Limit(Form.LENGTH if wraps else Form.PERIOD, routine, line, parts[0], parts[1])
        elif op is Op.COMPARISON and any(part.op is Op.ARITHMETIC and part.value == "%" for part in parts):
            yield from self._in_value(routine, line, max(parts, key=lambda part: part.value == "%"), hops, wraps=False)
        elif op is Op.COMPARISON and expr.value in ("in", "not in", "is", "is not"):
            if expr.value.startswith("is") and parts[0].op in (Op.LOCAL, Op.CALL):  # A helper answers None for "no".
                yield from self._in_value(routine, line, parts[0], hops, wraps=wraps)
            elif expr.value.endswith("in") and (end := _end_of_numbers(parts[1])):
                yield Limit(Form.COUNT, routine, line, parts[0], end)
        elif op in (Op.LOCAL, Op.GLOBAL, Op.ATTRIBUTE):
            yield from self._in_variable(routine, expr, hops - 1, wraps=wraps) if hops else ()
        elif op is Op.CALL and expr.callee not in ("min", "int", "str", "bool"):
            for callee, _ in self._index.callees(routine, expr)[:2] if hops and expr.callee != "len" else ():
                yield from self._in_results(callee, hops - 1, wraps=wraps)
        else:
            if op is Op.COMPARISON or (expr.callee == "min" and len(parts) == 3):
                yield from filter(None, [self._compared(routine, line, expr)])
            for part in (
                parts[1:] if op is Op.CALL or (op is Op.ITEM and wraps) else parts if op is not Op.ELEMENT else ()
            ):
                yield from self._in_value(routine, line, part, hops, wraps=wraps)

    def _in_variable(self, routine: Routine, variable: Expr, hops: int, *, wraps: bool) -> Iterator[Limit]:
        for store in self._index.stores(routine, variable)[:6]:
            if store.routine is not routine and not self._may_flip(store):
                continue
            action = store.action
            yield from self._in_value(store.routine, action.line, action.value, hops, wraps=wraps)
            if action.value.op is Op.CONSTANT:  # A flag is set, or a counter goes back to its start.
                tests = (test for test in tests_of(store) if not test.condition.ends_loop)
                yield from (each for test in tests for each in self._in_test(test, hops, wraps=wraps))
        if variable.op is Op.ATTRIBUTE:  # It may be a property.
            for function in self._index.named(variable.value):
                if function.code.co_argcount == 1:
                    yield from self._in_results(self._index.routine(function), hops, wraps=wraps)

    def _may_flip(self, store: Step) -> bool:
        """Whether another function's store can change, during the run, a flag that exists now."""
        return bool(self._call_paths.to(store)) and not self._is_on_a_new_object(store)

    def _is_on_a_new_object(self, store: Step) -> bool:
        """Attributes are matched by name, but `model = Net()` in a call that is yet to come makes another object."""
        routine, place = store.routine, store.action.target
        if place is None or place.op is not Op.ATTRIBUTE or self._index.function(routine).running:
            return False
        owner = place.parts[0]
        if owner.op is not Op.LOCAL or owner.value in (*routine.parameters, *routine.code.co_freevars):
            return False
        values = [each.value for each in routine.stores(Op.LOCAL, owner.value)]
        makers = [self._index.value(routine, each.parts[0]) if each.op is Op.CALL else None for each in values]
        return bool(makers) and all(is_a(maker, type) for maker in makers)

    def _in_results(self, routine: Routine, hops: int, *, wraps: bool) -> Iterator[Limit]:
        if not self._aliases.is_related(routine):
            return
        for action in routine.doing(Does.RETURN):
            yield from self._in_value(routine, action.line, action.value, hops, wraps=wraps)
            for test in tests_of(Step(routine, action)):
                yield from () if test.condition.ends_loop else self._in_test(test, hops, wraps=wraps)

    def _compared(self, routine: Routine, line: int, expr: Expr) -> Limit | None:
        left, right = expr.parts[-2:]
        if expr.op is Op.COMPARISON and expr.value not in _ORDERS:
            return None
        if any(each.op is Op.CONSTANT and type(each.value) not in (int, float) for each in (left, right)):
            return None
        for size, other in ((left, right), (right, left)):
            if not self._measures(routine, size) or self._measures(routine, other):
                continue
            if size.value == "%":
                return None
            if size.callee != "len" or self._aliases.position(routine, size.parts[-1]) != self._aliases.last:
                is_computed = any(node.op is Op.ARITHMETIC for node in self._expanded(routine, size))
                is_trivial = not is_computed and other.op is Op.CONSTANT and other.value in (0, 1)
                return None if is_trivial else Limit(Form.SIZE, routine, line, size, other, counts=True)
            is_trivial = other.op is Op.CONSTANT and other.value in (0, 1)
            return None if is_trivial else Limit(Form.LENGTH, routine, line, size, other)
        variables = [node for node in expr.walk() if node.name]
        counts = any(self._is_counter(routine, node) for node in variables[:6])
        return Limit(Form.COUNT, routine, line, left, right, counts=counts)

    def _is_counter(self, routine: Routine, variable: Expr) -> bool:
        stores = (store.action for store in self._index.stores(routine, variable))
        return any(each.is_augmented and each.value.value in ("+=", "-=") for each in stores)

    def _measures(self, routine: Routine, expr: Expr, hops: int = 2) -> bool:
        """Whether it is computed from the holder's length, or added up over its elements."""
        for node in self._expanded(routine, expr):
            subject = node.receiver or (node.parts[-1] if node.parts else None)
            position = None if subject is None else self._aliases.position(routine, subject)
            if (node.callee or node.name) in _SIZES and subject and self._uses.holds(routine, subject):
                return True
            if node.callee == "sum" and any(self._uses.holds(routine, each) for each in node.walk()):
                return True
            if hops and position is not None and position < self._aliases.last:
                name = "__len__" if node.callee == "len" else node.callee or node.name
                methods = [each for each in self._aliases.routines if each.code.co_name == name]
                results = [(each, action.value) for each in methods for action in each.doing(Does.RETURN)]
                if any(
                    value.op is not Op.COMPARISON and self._measures(each, value, hops - 1) for each, value in results
                ):
                    return True
        return False

    def _expanded(self, routine: Routine, expr: Expr, hops: int = 2) -> Iterator[Expr]:
        """The nodes of a sum or the like, and of the definitions of its variables."""
        yield expr
        if expr.op is Op.LOCAL and hops and len(stores := routine.stores(Op.LOCAL, expr.value)) == 1:
            yield from self._expanded(routine, stores[0].value, hops - 1)
        elif expr.op in (Op.ARITHMETIC, Op.UNARY, Op.EITHER, Op.COLLECTION):
            yield from (node for part in expr.parts for node in self._expanded(routine, part, hops))
        elif expr.op is Op.ITEM and expr.parts[0].name == "shape":
            yield expr.parts[0]


def _needs_equality(condition: Condition) -> bool:
    operator = "==" if condition.needed else "!="
    return condition.necessary and condition.test.op is Op.COMPARISON and condition.test.value == operator


def _end_of_numbers(numbers: Expr) -> Expr | None:
    """Where `range(...)` or a literal such as `(0, 1, 2)` ends."""
    if numbers.callee == "range":
        arguments = numbers.parts[1:]
        return arguments[:2][-1] if arguments else None
    values = numbers.value if numbers.op is Op.CONSTANT and type(numbers.value) in (tuple, frozenset) else ()
    if values and all(type(each) is int for each in values):
        return Expr(Op.CONSTANT, max(values) + 1)
    return None
