"""Finds a holder's limits: it starts from what the code does with it, and follows the values and flags that decide."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from leakcb.code.aliases import Aliases
from leakcb.code.bytecode.routine import Condition, Does, Expr, Op, Routine, Site
from leakcb.code.call_paths import CallPath, CallPaths, Test, tests_of
from leakcb.code.effort import STATEMENT_COST
from leakcb.code.limits import Form, Limit
from leakcb.code.live_code import LiveCode
from leakcb.code.uses import Effect, Use, UseFinder
from leakcb.heap.objects import is_a
from leakcb.support.frames import Line

_ORDERS = ("<", "<=", ">", ">=", "==", "!=")
_SIZES = ("len", "size", "numel", "nelement", "shape", "nbytes")
# A call of one of these is looked into as an operator is.
_TRANSPARENT = ("min", "int", "str", "bool")
_NOTHING = Expr(Op.UNKNOWN)
_ZERO, _ONE = Expr(Op.CONSTANT, 0), Expr(Op.CONSTANT, 1)
# A flag, a helper or a definition is followed this far from the test that uses it.
_MOST_HOPS = 3
# So many of the functions that a call may run are followed, and so many of a test's variables and of their stores.
_MOST_CALLEES = 2
_MOST_FOLLOWED = 6
_MOST_MILESTONES = 1024


class LimitFinder:
    """In its methods, `wraps` says to take a remainder for the index of a ring, and not for a period."""

    def __init__(self, code: LiveCode, aliases: Aliases, uses: UseFinder, ran: Container[Line]) -> None:
        self._code = code
        self._functions = code.functions
        self._aliases = aliases
        self._uses = uses
        # A flag may be set through any object, and not only through one on the holder's path.
        self._call_paths = CallPaths(code, concerns=lambda *_: True, ran=ran)

    def measuring(self, site: Site) -> Iterator[Limit]:
        """A statement's comparisons of the holder's size, whatever is done with their outcome."""
        routine, statement = site
        if statement.does is Does.ITERATE:
            return
        for node in statement.value.walk():
            if node.op is Op.COMPARISON and any(self._measures(routine, each) for each in node.parts):
                yield from (each for each in self._compared(routine, statement.line, node) if each.measures)

    def on_growth(self, use: Use, call_path: CallPath) -> list[Limit]:
        """The limits on a statement that adds: in the tests on the way to it, in its key and in what it stores."""
        routine, statement = use.site
        found = list(self._in_tests(call_path, _MOST_HOPS, wraps=True))
        # Two values that are equal at every step of growth, as in `if get_rank() == 0`, do not approach each other.
        equal = [test.condition.test.parts for test in call_path if _needs_equality(test.condition)]
        found = [each for each in found if each.form is not Form.COUNT or (each.left, each.right) not in equal]
        if use.key:
            found += self._in_value(routine, statement.line, use.key, _MOST_HOPS, wraps=True)
        if statement.does is Does.STORE:
            found += self._in_stored_value(routine, statement.value)
        found += self._in_amount(use.site)
        # A period only thins the growth out.
        return [each for each in found if each.form is not Form.PERIOD]

    def on_removal(self, use: Use, call_path: CallPath) -> list[Limit]:
        """The limits that decide when a statement takes from the holder, and how much."""
        routine, statement = use.site
        found = [each for test in call_path for each in self._in_test(test, _MOST_HOPS, wraps=False)]
        if use.effect is Effect.TRIMS:
            found += self._in_trim(use)
        removal = statement.value
        is_by_key = removal.op is Op.ITEM or (removal.callee in ("pop", "discard") and removal.arguments)
        if use.effect is Effect.SHRINKS and is_by_key:
            key = removal.parts[1]
            if any(each.operator == "-" for each in _terms(routine, key)):  # It is like `del kept[step - window]`.
                holder = removal.receiver or removal.parts[0]
                found.append(Limit(Form.OLDEST, routine, statement.line, key, holder, counts=True))
        return found

    def _in_stored_value(self, routine: Routine, value: Expr) -> Iterator[Limit]:
        """The tests that choose between a longer value and a cut one, here or in a helper."""
        choices = []
        if value.op is Op.LOCAL:
            choices = [Site(routine, each) for each in routine.stores(value)]
        elif value.op is Op.CALL:
            helpers = [each for each, _ in self._code.callees(routine, value)[:_MOST_CALLEES] if each.is_users]
            choices = [Site(helper, each) for helper in helpers for each in helper.doing(Does.RETURN)]
        for choice in choices:
            if len(choices) > 1 and any(node.op is Op.SLICE for node in choice.statement.value.walk()):
                yield from self._in_tests(tests_of(choice), 1, wraps=False)

    def _in_amount(self, site: Site) -> Iterator[Limit]:
        """The room that is left, where it says how much is added: `extend(items[:room])`, `for _ in range(room)`."""
        routine, statement = site
        heads = [each.value for each in routine.doing(Does.ITERATE) if any(each.line in at for at in statement.loops)]
        # The innermost loop around a step only adds. The loop of the steps themselves ends with the run.
        is_running = self._functions.of(routine).runs_in(statement.loops[:1])
        values = [statement.value, *([] if is_running else heads[-1:])]
        values += [each for value in values for node in value.walk() for each in routine.assigned(node)]
        self._code.effort.spend(STATEMENT_COST * len(values))
        for node in (node for value in values for node in value.walk()):
            if node.op is Op.SLICE and node.parts[0].is_constant(None, 0):
                yield from self._in_room(routine, statement.line, node.parts[1])
            elif node.callee in ("range", "islice") and node.arguments:
                yield from self._in_room(routine, statement.line, node.arguments[-1])

    def _in_room(self, routine: Routine, line: int, room: Expr) -> Iterator[Limit]:
        for term in _terms(routine, room):
            stores = self._functions.stores(routine, term) if term.name else []
            if any(each.statement.value.operator == "-=" for each in stores):
                yield Limit(Form.COUNT, routine, line, term, _ZERO, counts=True)
            elif term.operator == "-" and term.parts[1].op is not Op.CONSTANT:
                limits = self._compared(routine, line, Expr(Op.COMPARISON, ">", term.parts))
                yield from (each for each in limits if each.measures or each.counts)

    def _in_trim(self, use: Use) -> Iterator[Limit]:
        """The limit in a slice, a selection or a filter."""
        routine, statement = use.site
        line = statement.line
        kept = [] if statement.does is Does.DELETE else self._uses.derivation(routine, statement.value)
        for node in (node for each in kept or [use.subject] for node in each.walk()):
            if node.op is Op.SLICE:
                if length := length_left(node, keeps=bool(kept)):
                    yield Limit(Form.LENGTH, routine, line, _NOTHING, length)
            elif node.callee in ("nlargest", "nsmallest") and node.arguments:
                yield Limit(Form.LENGTH, routine, line, _NOTHING, node.arguments[0])
            elif node.callee in ("sample", "topk") and node.arguments:
                yield Limit(Form.LENGTH, routine, line, _NOTHING, node.arguments[-1])
            elif node.code:
                inner = self._functions.routine(self._functions.add(node.code))
                for test in inner.doing(Does.TEST):
                    yield from self._in_value(inner, test.line, test.value, 1, wraps=False)
            elif node.is_comprehension:
                for test in routine.doing(Does.TEST):
                    if test.loops and line <= test.line <= max(test.loops[0]):
                        yield from self._in_value(routine, test.line, test.value, 1, wraps=False)

    def _in_tests(self, tests: Iterable[Test], hops: int, *, wraps: bool) -> Iterator[Limit]:
        """Without the tests that end a loop. Those limit the run, and not what it keeps."""
        for test in tests:
            if not test.condition.ends_loop:
                yield from self._in_test(test, hops, wraps=wraps)

    def _in_test(self, test: Test, hops: int, *, wraps: bool) -> Iterator[Limit]:
        self._code.effort.spend(STATEMENT_COST)
        routine, condition = test
        expr = condition.test
        # In `if step % 10 == 0` the remainder is a period, though in `index = step % 10` it may wrap a ring.
        operands = expr.parts if expr.op in (Op.COMPARISON, Op.UNARY) else [expr]
        if remainder := _remainder_among(operands):
            yield Limit(Form.PERIOD, routine, condition.line, remainder.parts[0], remainder.parts[1])
        elif expr.name and self._is_counter(routine, expr):  # It is like `if remaining:`.
            yield Limit(Form.COUNT, routine, condition.line, expr, _ZERO, counts=True)
        elif _quotient(expr):  # It is like `if not step // n:`.
            yield from self._compared(routine, condition.line, Expr(Op.COMPARISON, "==", (expr, _ZERO)))
        else:
            yield from self._in_value(routine, condition.line, expr, hops, wraps=wraps)

    def _in_value(self, routine: Routine, line: int, expr: Expr, hops: int, *, wraps: bool) -> Iterator[Limit]:
        self._code.effort.spend(STATEMENT_COST)
        parts = expr.parts
        if expr.operator in ("%", "%="):
            is_formatting = parts[0].op is Op.CONSTANT and type(parts[0].value) in (str, bytes)
            if not is_formatting:
                yield Limit(Form.LENGTH if wraps else Form.PERIOD, routine, line, parts[0], parts[1])
        elif wraps and expr.operator == "&" and parts[1].op is Op.CONSTANT:  # It is like `step & 1023`.
            yield Limit(Form.LENGTH, routine, line, parts[0], parts[1])
        elif wraps and expr.op is Op.FIELD and expr.value == 1 and parts[0].callee == "divmod":
            yield Limit(Form.LENGTH, routine, line, parts[0].parts[-2], parts[0].parts[-1])
        elif expr.op is Op.COMPARISON and (remainder := _remainder_among(parts)):
            yield from self._in_value(routine, line, remainder, hops, wraps=False)
        elif expr.operator in ("is", "is not"):
            if parts[0].op in (Op.LOCAL, Op.CALL):  # A helper may answer None for "no".
                yield from self._in_value(routine, line, parts[0], hops, wraps=wraps)
        elif expr.operator in ("in", "not in"):
            if end := self._end_of_numbers(routine, *parts):
                yield Limit(Form.COUNT, routine, line, parts[0], end)
        elif expr.name:
            if hops:
                yield from self._in_variable(routine, expr, hops - 1, wraps=wraps)
        elif expr.op is Op.CALL and expr.callee not in _TRANSPARENT:
            if hops and expr.callee != "len":
                for callee, _ in self._code.callees(routine, expr)[:_MOST_CALLEES]:
                    yield from self._in_results(callee, hops - 1, wraps=wraps)
        elif expr.op is not Op.ELEMENT:
            if expr.op is Op.COMPARISON or (expr.callee == "min" and len(expr.arguments) == 2):
                yield from self._compared(routine, line, expr)
            if expr.op is Op.CALL or (expr.op is Op.ITEM and wraps):
                parts = parts[1:]
            for part in parts:
                yield from self._in_value(routine, line, part, hops, wraps=wraps)

    def _in_variable(self, routine: Routine, variable: Expr, hops: int, *, wraps: bool) -> Iterator[Limit]:
        for store in self._functions.stores(routine, variable)[:_MOST_FOLLOWED]:
            # Another function's store matters only if it can change, during the run, a flag that exists now.
            if store.routine is not routine and (not self._call_paths.to(store) or self._is_on_a_new_object(store)):
                continue
            value = store.statement.value
            yield from self._in_value(store.routine, store.statement.line, value, hops, wraps=wraps)
            if value.op is Op.CONSTANT:  # A flag is set, or a counter goes back to its start.
                yield from self._in_tests(tests_of(store), hops, wraps=wraps)
        for function in self._functions.named(variable.name):
            may_be_property = variable.op is Op.ATTRIBUTE and function.code.co_argcount == 1
            if may_be_property:
                yield from self._in_results(self._functions.routine(function), hops, wraps=wraps)

    def _is_on_a_new_object(self, store: Site) -> bool:
        """Attributes are matched by name, but `model = Net()` in a call that is yet to come makes another object."""
        routine, statement = store
        place = statement.target
        if place is None or place.op is not Op.ATTRIBUTE or self._functions.of(routine).running:
            return False
        owner = place.parts[0]
        values = routine.assigned(owner)
        if not values or owner.name in routine.parameters + routine.code.co_freevars:
            return False
        return all(each.op is Op.CALL and is_a(self._code.value(routine, each.parts[0]), type) for each in values)

    def _in_results(self, routine: Routine, hops: int, *, wraps: bool) -> Iterator[Limit]:
        """A library's function is followed only if it deals with the holder."""
        if routine.is_users or routine in self._aliases.routines:
            for result in routine.doing(Does.RETURN):
                yield from self._in_value(routine, result.line, result.value, hops, wraps=wraps)
                yield from self._in_tests(tests_of(Site(routine, result)), hops, wraps=wraps)

    def _compared(self, routine: Routine, line: int, expr: Expr) -> Iterator[Limit]:
        """The limit in a comparison or a `min` of two numbers, if there is one."""
        left, right = expr.parts[-2:]
        if expr.op is Op.COMPARISON and expr.operator not in _ORDERS:
            return
        if any(each.op is Op.CONSTANT and type(each.value) not in (int, float) for each in (left, right)):
            return
        if expr.op is Op.COMPARISON and (quotient := _quotient(routine.definition(left) or left)):
            # A quotient stands still for long, so its dividend is compared with where the quotient will have moved on.
            edge = right if expr.operator in ("<", ">=") else Expr(Op.ARITHMETIC, "+", (right, _ONE))
            left, right = quotient.parts[0], Expr(Op.ARITHMETIC, "*", (quotient.parts[1], edge))
        is_left_size = self._measures(routine, left)
        if is_left_size == self._measures(routine, right):
            variables = [node for node in expr.walk() if node.name]
            counts = any(self._is_counter(routine, node) for node in variables[:_MOST_FOLLOWED])
            yield Limit(Form.COUNT, routine, line, left, right, counts=counts)
            return
        size, other = (left, right) if is_left_size else (right, left)
        if size.operator == "%":
            return
        asks_if_empty = other.is_constant(0, 1)
        if size.callee == "len" and self._aliases.position(routine, size.parts[-1]) == self._aliases.last:
            if not asks_if_empty:
                yield Limit(Form.LENGTH, routine, line, size, other)
        elif not asks_if_empty or any(node.op is Op.ARITHMETIC for node in _terms(routine, size)):
            yield Limit(Form.SIZE, routine, line, size, other, counts=True)

    def _end_of_numbers(self, routine: Routine, member: Expr, numbers: Expr) -> Expr | None:
        """Where `range(...)`, a literal such as `(0, 1, 2)` or a list of milestones ends."""
        if numbers.callee == "range" and numbers.arguments:
            return numbers.arguments[:2][-1]
        values = self._code.value(routine, numbers)
        is_short = type(values) in (tuple, frozenset, list, set) and 0 < len(values) <= _MOST_MILESTONES
        if type(values) is range:
            return Expr(Op.CONSTANT, values.stop)
        if not is_short or not all(type(each) is int for each in list(values)):
            return None
        # A variable may as well be the keys that have been seen, or labels to pick, unless a step is looked up in it.
        is_step = type(self._code.value(routine, member)) is int and not self._uses.holds(routine, numbers)
        return Expr(Op.CONSTANT, max(values) + 1) if numbers.op is Op.CONSTANT or is_step else None

    def _is_counter(self, routine: Routine, variable: Expr) -> bool:
        stores = self._functions.stores(routine, variable)
        return any(store.statement.value.operator in ("+=", "-=") for store in stores)

    def _measures(self, routine: Routine, expr: Expr, hops: int = 2) -> bool:
        """Whether it is computed from the holder's length, or added up over its elements."""
        for term in _terms(routine, expr):
            if not term.parts:
                continue
            name = term.callee or term.name
            subject = term.receiver or term.parts[-1]
            if name in _SIZES and self._uses.holds(routine, subject):
                return True
            if term.callee == "sum" and any(self._uses.holds(routine, each) for each in term.walk()):
                return True
            position = self._aliases.position(routine, subject)
            is_on_owner = position is not None and position < self._aliases.last
            if hops and is_on_owner and self._method_measures("__len__" if term.callee == "len" else name, hops - 1):
                return True
        return False

    def _method_measures(self, name: str, hops: int) -> bool:
        methods = (each for each in self._aliases.routines if each.code.co_name == name)
        results = ((method, each.value) for method in methods for each in method.doing(Does.RETURN))
        return any(value.op is not Op.COMPARISON and self._measures(method, value, hops) for method, value in results)


def _terms(routine: Routine, expr: Expr, hops: int = 2) -> Iterator[Expr]:
    """The nodes of a sum or the like, and of the definitions of its variables."""
    yield expr
    if hops and (definition := routine.definition(expr)):
        yield from _terms(routine, definition, hops - 1)
    elif expr.op in (Op.ARITHMETIC, Op.UNARY, Op.EITHER, Op.COLLECTION):
        for part in expr.parts:
            yield from _terms(routine, part, hops)
    elif expr.callee in ("min", "max"):
        for argument in expr.arguments:
            yield from _terms(routine, argument, hops)
    elif expr.op is Op.ITEM and expr.parts[0].name == "shape":
        yield expr.parts[0]


def length_left(cut: Expr, *, keeps: bool) -> Expr | None:
    """The length that is left if this slice is kept, or if it is dropped."""
    edges = [each for each in cut.parts if not each.is_constant(None)]
    if len(edges) != 1:
        return None
    (edge,) = edges
    is_negative = edge.op is Op.UNARY or (type(edge.value) is int and edge.value < 0)
    # `x[-n:]` and `x[:n]` have n elements. `x[n:]` and `x[:-n]` have all but n.
    has_fixed_length = is_negative == (edge is cut.parts[0])
    return edge if has_fixed_length == keeps else None


def _remainder_among(operands: Iterable[Expr]) -> Expr | None:
    return next((each for each in operands if each.operator == "%"), None)


def _needs_equality(condition: Condition) -> bool:
    operator = "==" if condition.needed else "!="
    return condition.necessary and not condition.ends_loop and condition.test.operator == operator


def _quotient(expr: Expr) -> Expr | None:
    """The division in `a // b` or `int(a / b)`."""
    if expr.callee == "int" and expr.arguments and expr.arguments[0].operator == "/":
        return expr.arguments[0]
    return expr if expr.operator == "//" else None
