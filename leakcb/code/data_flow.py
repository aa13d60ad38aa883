"""Follows a holder's contents through statements and calls, to see of how many items the bytes are read.

Whatever cannot be followed counts as read, since a read that is missed would make a leak of a result.
"""

from __future__ import annotations

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch

from leakcb.code import routes
from leakcb.code.aliases import Aliases
from leakcb.code.bytecode.routine import VARIABLES, Does, Expr, Op, Routine, Site, Statement
from leakcb.code.call_paths import Test, tests_of
from leakcb.code.effort import STATEMENT_COST
from leakcb.code.functions import Function, FunctionKey
from leakcb.code.limit_finder import length_left
from leakcb.code.live_code import LiveCode
from leakcb.code.routes import NOWHERE, Route, Routes
from leakcb.code.values import UNREADABLE, as_number, class_attribute
from leakcb.heap.objects import is_a

# These functions, attributes and methods do not look at the bytes.
_PEEKS = frozenset(("len", "isinstance", "bool", "id", "type", "hasattr", "getattr", "wait", "choice"))
_FACTS = frozenset(("shape", "dtype", "device", "ndim", "nbytes", "size", "dim", "numel", "element_size"))
_UPKEEP = frozenset(("append", "extend", "insert", "clear", "keys", "reverse", "done", "cancel", "exception"))
# These give the same contents again, and those of the third line compare the items on the way.
_SAME = ("copy", "deepcopy", "dict", "result", "as_completed")
_LISTS = ("list", "tuple", "reversed", "iter")
_ORDERS = ("sorted", "sort", "max", "min")
# A library's object works through all that it has gathered in these.
_SUMS_UP = ("compute", "getvalue")
_SAVES = ("save", "dump", "dumps")
_BUILT_IN_METHODS = frozenset(name for cls in (dict, list, set, str) for name in dir(cls))
_MOST_DEPTH = 6


class DataFlow:
    """`starts` has the routes from each position on the holder's path. The two functions rule out tests and callees."""

    def __init__(
        self,
        code: LiveCode,
        aliases: Aliases,
        starts: list[Routes],
        is_never_passed: Callable[[Test], bool],
        is_idle: Callable[[Routine], bool],
    ) -> None:
        self.items = 0.0
        """The most items whose bytes a statement has read."""
        self._code = code
        self._aliases = aliases
        self._starts = starts
        self._is_never_passed = is_never_passed
        self._is_idle = is_idle
        self._leading = _leading_to(code, aliases.routines)
        self._variables: dict[FunctionKey, Routes] = defaultdict(frozenset)
        self._turns: dict[FunctionKey, float] = {}
        """How many values each variable of a loop takes."""
        self._arguments: dict[FunctionKey, Expr] = {}
        """What each parameter was last given."""
        self._stored: set[str] = set()
        self._results: dict[Expr, Routes] = {}
        self._returned: dict[Routine, Routes] = {}
        self._depth = 0

    def read(self, found: Iterable[Route]) -> None:
        self.items = max([self.items, *(each.items for each in found if each.is_data)])

    def resume(self, call: Statement, result: Routes) -> None:
        """Take this for the result of a call that is under way."""
        self._results[call.value] = result

    def run(self, routine: Routine, statements: Iterable[Statement]) -> Routes:
        """Return the routes from what the statements return."""
        returned = NOWHERE
        for statement in statements:
            if self.items == math.inf:
                break
            if any(map(self._is_switched_off, tests_of(Site(routine, statement)))):
                continue
            if statement.does is Does.CALL:
                self._results[statement.value] = self._call(routine, statement.value)
            elif statement.target:
                self._store(routine, statement, statement.target)
            elif statement.does is Does.RETURN:
                returned |= self._routes(routine, statement.value)
            elif statement.does is Does.TEST:
                self._routes(routine, statement.value)
        if routine.code.co_flags & inspect.CO_GENERATOR:
            return frozenset(each.listed() for each in returned)
        return returned

    def run_hooks(self, pattern: str, *, methods: bool = True) -> None:
        """For the functions whose names match, if they may lead to the holder."""
        for name in sorted(filter(re.compile(pattern).fullmatch, self._leading)):
            for function in self._code.functions.named(name):
                if function.is_users and (methods or not function.is_method):
                    self._call_back(self._code.functions.routine(function))

    def _is_switched_off(self, test: Test) -> bool:
        """Whether it is a flag that is off, and that nothing has set on the way here."""
        asked = test.condition.test
        flag = asked.parts[0] if asked.operator in ("is", "is not") else asked
        if not flag.name or flag.name in self._stored or not self._is_never_passed(test):
            return False
        return len(self._code.functions.stores(test.routine, flag)) < 2

    def _store(self, routine: Routine, statement: Statement, target: Expr) -> None:
        value = statement.value
        found = self._routes(routine, value)
        self._stored.add(target.name)
        if target.op not in VARIABLES:
            self.read(found)
            return
        key = self._aliases.key(routine, target)
        self._variables[key] |= found
        if statement.loops:
            numbers = value.parts[0] if value.op is Op.ELEMENT else value
            is_range = numbers.callee == "range" and numbers.arguments
            ends = numbers.arguments[:2]
            self._turns[key] = max(self._number(routine, each) for each in ends) if is_range else math.inf

    # Expressions.

    def _routes(self, routine: Routine, expr: Expr) -> Routes:
        self._code.effort.spend(STATEMENT_COST)
        if expr.op is Op.CALL:
            return self._results.get(expr, NOWHERE) | self._start(routine, expr)
        if expr.op in VARIABLES:
            return self._variables[self._aliases.key(routine, expr)] | self._start(routine, expr)
        parts = [self._routes(routine, part) for part in expr.parts]
        if expr.op is Op.ATTRIBUTE:
            return self._attribute(routine, expr, parts[0])
        if expr.op is Op.ITEM:
            self.read(parts[1])
            return self._item(routine, parts[0], expr.parts[1]) | self._start(routine, expr)
        if expr.op is Op.FIELD:
            return routes.item(parts[0], Expr(Op.CONSTANT, expr.value), 1)
        if expr.op is Op.ELEMENT:
            self._go_through(parts[0])
            return routes.elements(parts[0])
        if expr.op is Op.COLLECTION:
            return routes.collection(expr, parts)
        if expr.op is Op.EITHER:
            return NOWHERE.union(*parts)
        if expr.operator not in ("is", "is not", "in", "not in", "not"):
            self.read(NOWHERE.union(*parts))
        return NOWHERE

    def _start(self, routine: Routine, expr: Expr) -> Routes:
        position = self._aliases.position(routine, expr)
        return NOWHERE if position is None or position > self._aliases.last else self._starts[position]

    def _attribute(self, routine: Routine, expr: Expr, owner: Routes) -> Routes:
        if expr.name in _FACTS:
            return NOWHERE
        if expr.name == "__dict__":
            return routes.variables(owner)
        found = routes.attribute(owner, expr.name) | self._start(routine, expr)
        if owner or expr.name in self._leading:
            for function in filter(_is_property, self._code.functions.named(expr.name)):
                getter = self._code.functions.routine(function)
                found |= self._enter(getter, {getter.parameters[0]: owner})
        return found

    def _item(self, routine: Routine, container: Routes, key: Expr) -> Routes:
        if not container:
            return NOWHERE
        if key.op is Op.SLICE:
            length = length_left(key, keeps=True)
            most = self._number(routine, length) if length else math.inf
            return frozenset(each.at_most(most) if each.first in routes.GATHERED else each for each in container)
        turns = self._turns_of(routine, key)
        if turns > 1:
            self._go_through(container)
        return routes.item(container, key, turns)

    def _go_through(self, found: Routes) -> None:
        """An object of the user's, such as a data set, hands out its items through these methods."""
        if any(each.first.startswith(".") and not each.is_data for each in found):
            for routine in self._aliases.routines:
                if routine.is_users and routine.code.co_name in ("__iter__", "__getitem__"):
                    self._call_back(routine)

    def _call_back(self, routine: Routine) -> None:
        """For a function that other code calls, with any arguments and for any use of its result."""
        for name in routine.parameters:
            self._turns[self._aliases.key(routine, Expr(Op.LOCAL, name))] = math.inf
        self.read(self._enter(routine))

    def _turns_of(self, routine: Routine, expr: Expr) -> float:
        keys = (self._aliases.key(routine, node) for node in expr.walk() if node.op in VARIABLES)
        return max((self._turns.get(key, 1) for key in keys), default=1)

    def _number(self, routine: Routine, expr: Expr) -> float:
        """Its size, if it is a constant or a setting. Any other number may grow with the holder."""
        variables = [node for node in expr.walk() if node.op in VARIABLES]
        values = (self._arguments.get(self._aliases.key(routine, each), routine.definition(each)) for each in variables)
        for node in (node for each in (expr, *values) if each for node in each.walk()):
            stores = self._code.functions.stores(routine, node) if node.name else []
            changes = len(stores) > 1 or any(each.statement.loops for each in stores)
            if node.op is Op.CALL or node.name == "shape" or changes:
                return math.inf
        number = as_number(self._code.value(routine, expr))
        return math.inf if number is None else abs(number)

    # Calls.

    def _call(self, routine: Routine, call: Expr) -> Routes:
        arguments = [self._routes(routine, each) for each in call.arguments]
        subject = self._routes(routine, call.receiver or call.parts[0])
        for argument in call.arguments:
            if argument.code:
                self._call_back(self._code.functions.routine(self._code.functions.add(argument.code)))
            elif argument.name in self._leading and not self._is_namesake(routine, argument):
                self.run_hooks(re.escape(argument.name), methods=argument.op is Op.ATTRIBUTE)
            elif argument.op is Op.CONSTANT and type(argument.value) is str and argument.value.isidentifier():
                self.run_hooks(rf"(\w+_)?{argument.value}")  # It may be like `self.call_hooks("train_end")`.
        if not call.receiver:  # A container is never what is called, though `getattr(x, name)` may stand for it.
            subject = frozenset(each for each in subject if each.first not in routes.GATHERED)
        is_builtin = any(each.first[:1] != "." for each in subject)
        is_relevant = subject or any(arguments) or self._may_lead_to_holder(routine, call) or call.parts[0].code
        callees = self._code.callees(routine, call, users_only=True) if is_relevant and not is_builtin else []
        if not callees:
            return self._by_library(routine, call, subject, arguments)
        found = NOWHERE
        for callee, given in callees:
            named = {name: each for name, each in given.items() if name in callee.parameters}
            # What goes into a new object, or among any number of arguments, is not followed.
            followed = () if callee.code.co_name == "__init__" else named.values()
            for argument, each in zip(call.arguments, arguments, strict=True):
                self.read(NOWHERE if argument in followed else each)
            found |= self._enter(callee, dict(self._bind(routine, callee, named)))
        return found

    def _is_namesake(self, routine: Routine, expr: Expr) -> bool:
        """Whether a variable only shares a function's name: it has an item, or an argument that has been followed."""
        if expr.op not in VARIABLES:
            return False
        is_item = any(each.value.op in (Op.ELEMENT, Op.FIELD) for each in routine.stores(expr))
        return is_item or self._aliases.key(routine, expr) in self._arguments

    def _may_lead_to_holder(self, routine: Routine, call: Expr) -> bool:
        """On an unknown object, `get` is far more likely a dict's than the user's own method of that name."""
        if call.callee not in self._leading:
            return False
        if call.receiver is None or call.callee not in _BUILT_IN_METHODS:
            return True
        return self._code.value(routine, call.receiver) is not UNREADABLE

    def _bind(self, routine: Routine, callee: Routine, given: dict[str, Expr]) -> Iterator[tuple[str, Routes]]:
        for name, argument in given.items():
            key = self._aliases.key(callee, Expr(Op.LOCAL, name))
            self._turns[key] = self._turns_of(routine, argument)
            self._arguments[key] = routine.definition(argument) or argument
            yield name, self._routes(routine, argument)

    def _enter(self, callee: Routine, given: dict[str, Routes] | None = None) -> Routes:
        """A function is followed again only if it is given something new."""
        is_new = callee not in self._returned or callee.code.co_name.startswith("<")
        for name, found in (given or {}).items():
            key = self._aliases.key(callee, Expr(Op.LOCAL, name))
            is_new |= not found <= self._variables[key] or self._turns.get(key, 1) > 1
            self._variables[key] |= found
            self.read(found if self._depth >= _MOST_DEPTH else NOWHERE)
        self._returned.setdefault(callee, NOWHERE)
        if is_new and self._depth < _MOST_DEPTH and not self._is_idle(callee):
            self._depth += 1
            self._returned[callee] |= self.run(callee, callee.statements)
            self._depth -= 1
        return self._returned[callee]

    def _by_library(self, routine: Routine, call: Expr, subject: Routes, arguments: list[Routes]) -> Routes:
        name = call.callee
        first = subject or next(iter(arguments), NOWHERE)
        if name in ("test", "predict"):  # A Trainer goes on to its next stage.
            self.run_hooks(rf"{name}_step|on_{name}_\w+")
        if name in _PEEKS or name in _FACTS or (subject and name in _UPKEEP):
            return NOWHERE
        if name in ("vars", "asdict", "_asdict"):
            return routes.variables(first)
        if name in _SAME:
            return first
        if name in _LISTS or name in _ORDERS:
            self._go_through(first)
            listed = frozenset(each for each in first if each.first != routes.VALUES)
            if name in _ORDERS:
                self.read(each for each in listed if len(each.labels) <= 1 and "key" not in call.value)
            return frozenset(each.rest.at_most(1) for each in listed) if name in ("max", "min") else listed
        # The arguments of `zip(first, *others)` come as one tuple, in which they cannot be told apart.
        if name in ("zip", "enumerate") and arguments and call.arguments[0].op is not Op.COLLECTION:
            self._go_through(first)
            # After `*rows`, the keywords come as one dict.
            keywords = len(call.value) or sum(
                each.op is Op.COLLECTION and each.value == "map" for each in call.arguments
            )
            columns = arguments[: len(arguments) - keywords]
            if name == "zip" and len(columns) == 1:
                return routes.transposed(first)
            return routes.zipped(columns, start=int(name == "enumerate"))
        if subject and name in ("values", "items"):
            return routes.values(subject, "[1]") if name == "items" else routes.values(subject)
        if subject and name in ("get", "pop") and arguments:
            return self._item(routine, subject, call.arguments[0])
        self.read(Route((), each.items) if name in _SUMS_UP else each for each in subject)
        for argument, found in zip(call.arguments, arguments, strict=True):
            self._go_through(found)
            # A model is saved for its weights, whatever else it has.
            is_saved = found and name in _SAVES and not is_a(self._code.value(routine, argument), torch.nn.Module)
            self.read(Route((), each.items) if is_saved else each for each in found)
        return NOWHERE


def _is_property(function: Function) -> bool:
    is_getter = function.is_users and function.is_method and function.code.co_argcount == 1
    return is_getter and function.cls is not None and not callable(class_attribute(function.cls, function.name))


def _leading_to(code: LiveCode, routines: list[Routine]) -> set[str]:
    """The names of the user's functions that may lead to these, found without decoding any."""
    names: set[str] = set()
    found = [code.functions.of(each) for each in routines]
    for _ in range(_MOST_DEPTH):
        code.effort.spend(len(found))
        found += [each.parent for each in found if each.parent and each.name.startswith("<")]
        fresh = {each.name for each in found if each.is_users} - names
        names |= fresh
        found = code.functions.with_words(fresh)
    return names
