"""Which of a holder's items each read needs, so that advice keeps those reads working.

A read that is not recognised needs all of them.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterator
from typing import NamedTuple

from leakcb.code import routes
from leakcb.code.aliases import Aliases
from leakcb.code.bytecode.routine import VARIABLES, Does, Expr, Op, Routine, Site, is_top_level
from leakcb.code.call_paths import CallPaths, Test, overrides_a_library, tests_of
from leakcb.code.data_flow import DataFlow
from leakcb.code.effort import STATEMENT_COST
from leakcb.code.limit_finder import LimitFinder
from leakcb.code.live_code import LiveCode
from leakcb.code.removals import RemovalFinder
from leakcb.code.sighting import Sighting
from leakcb.code.uses import UseFinder
from leakcb.code.values import as_number
from leakcb.heap.objects import is_a
from leakcb.heap.tree import Node, Path
from leakcb.support.user_code import is_plumbing

_UPKEEP = ("append", "extend", "add", "update", "clear", "copy_", "add_")
_SUMS = ("sum", "mean", "fsum", "fmean")
_PACKS = ("stack", "cat", "concatenate", "tensor", "array", "asarray")
_MOST_CALLERS = 3


class Needs(enum.Enum):
    """What a read needs of the holder."""

    LATEST = enum.auto()
    """A known number of the newest items."""
    RECENT = enum.auto()
    """An unknown number of them."""
    UNCONSUMED = enum.auto()
    """The items from a cursor on, which only moves forward."""
    POSITION = enum.auto()
    LENGTH = enum.auto()
    SUM = enum.auto()
    LOOKUP = enum.auto()
    """An entry, if it is there."""
    ENTRY = enum.auto()
    REMOVAL = enum.auto()
    """An entry, which it takes out."""
    ALL = enum.auto()


class Read(NamedTuple):
    """One place in the code that needs something of the holder."""

    needs: Needs
    site: Site
    number: int = 0
    """For the latest items, how many."""
    cursor: str = ""


class ReadFinder:
    """For one holder. Any question may raise `UnreadCodeError`."""

    def __init__(self, code: LiveCode, path: Path, nodes: list[Node], seen: Sighting) -> None:
        self._code = code
        self._aliases = Aliases(code, path, nodes, seen.aliases)
        self._routes = routes.from_path(code.reader, path, nodes[-1])
        uses = UseFinder(code, self._aliases, is_sequence=False, users=True)
        limits = LimitFinder(code, self._aliases, uses, seen.ran)
        self._settings = RemovalFinder(code, self._aliases, CallPaths(code, self._aliases.concerns, seen.ran), limits)
        self._is_dict = is_a(nodes[-1].example, dict)
        # The methods of a tensor or a dict all deal with it, but only on behalf of their callers.
        routines = (each for each in self._aliases.routines if each.is_users or not is_plumbing(each.code.co_filename))
        sites = [site for routine in routines for site in routine.sites()]
        self._results: set[Expr] = set()
        """The calls that return the holder."""
        for site in list(sites):
            if callers := self._given_back_to(site):
                sites.remove(site)
                self._results.update(each.statement.value for each in callers)
                sites += [each for caller in callers for each in caller.routine.sites() if each not in sites]
        code.effort.spend(STATEMENT_COST * len(sites))
        self._stores = [site for site in sites if site.statement.target and self._is_entry(site)]
        found = [read for site in sites for read in self._reads(site)]
        self.reads = [read for read in found if self._can_run(read.site)]
        self.idle = [read for read in found if read not in self.reads]
        """Those in functions that nothing calls, or behind a setting that is off."""

    def may_reach(self, read: Read, field: str) -> bool:
        """For the name of the items' largest field. Even a test of its length would fail without it."""
        routine, statement = read.site
        later = routine.statements[routine.statements.index(statement) :]
        naming = {each.name for each in self._code.functions.with_words([field]) if each.is_users}
        for node in (node for each in later for node in each.value.walk()):
            words = node.code.co_names + node.code.co_consts if node.code else (node.value,)
            if node.callee in naming or any(type(each) is str and each == field for each in words):
                return True
        flow = DataFlow(self._code, self._aliases, self._routes, lambda _: False, lambda _: False)
        flow.read(flow.run(routine, later))
        return flow.items > 0 or bool(self._results)

    def _given_back_to(self, site: Site) -> list[Site]:
        """The callers, if this statement returns the holder and only the user's code calls its function."""
        routine, statement = site
        if statement.does is not Does.RETURN or routine.code.co_flags & inspect.CO_GENERATOR:
            return []
        function = self._code.functions.of(routine)
        if not self._is_holder(routine, statement.value) or function.running or overrides_a_library(function):
            return []
        references = self._code.functions.references(routine)
        return [each for each, _ in references] if all(called for _, called in references) else []

    def _is_holder(self, routine: Routine, expr: Expr) -> bool:
        return expr in self._results or self._aliases.position(routine, expr) == self._aliases.last

    def _is_entry(self, store: Site) -> bool:
        target = store.statement.target
        return target is not None and target.op is Op.ITEM and self._is_holder(store.routine, target.parts[0])

    def _holds(self, routine: Routine, expr: Expr) -> bool:
        """Whether it is the holder, or a plain container around it."""
        position = self._aliases.last if expr in self._results else self._aliases.position(routine, expr)
        return position is not None and self._aliases.innermost_name <= position <= self._aliases.last

    def _reads(self, site: Site) -> Iterator[Read]:
        routine, statement = site
        value, target = statement.value, statement.target
        if statement.does is Does.DELETE:
            if value.op is Op.ITEM and self._is_holder(routine, value.parts[0]):
                yield Read(Needs.REMOVAL if self._is_dict else Needs.POSITION, site)
            return
        is_alias = target is not None and target.op in VARIABLES and value not in self._results
        roots = [value]
        if statement.does is Does.CALL:
            yield from self._by_call(site, value)
            roots = [value.receiver or value.parts[0], *value.arguments]
        elif statement.does is not Does.TEST and not is_alias and self._holds(routine, value):
            yield Read(Needs.ALL, site)
        if target and not self._is_entry(site):  # It may be like `holder[key].field = value`.
            roots += target.parts
        for root in roots:
            # A call inside an expression is a statement of its own.
            for node in root.walk(lambda node: () if node.op is Op.CALL else node.parts):
                yield from self._by_operation(site, node) if node.op is not Op.CALL else ()

    def _by_operation(self, site: Site, node: Expr) -> Iterator[Read]:
        routine = site.routine
        if not any(self._holds(routine, part) for part in node.parts) or self._is_rebuilding(routine, node):
            return
        if node.op is Op.ITEM or node.operator in ("in", "not in"):
            container, key = node.parts if node.op is Op.ITEM else node.parts[::-1]
            if self._is_holder(routine, container):
                yield self._by_key(site, key, may_lack=node.op is not Op.ITEM)
        elif node.op is Op.ATTRIBUTE:
            yield Read(Needs.LENGTH if node.name == "shape" else Needs.ALL, site)
        elif node.operator not in ("not", "is", "is not"):
            yield Read(Needs.ALL, site)

    def _is_rebuilding(self, routine: Routine, node: Expr) -> bool:
        """Whether it is the old part in `x = cat([x, y])` or `x += y`, whose result goes nowhere else."""
        if node.op not in (Op.COLLECTION, Op.ARITHMETIC):
            return False
        self._code.effort.spend(len(routine.statements))
        stores = [each for each in routine.doing(Does.STORE) if node in (each.value, *each.value.arguments)]
        return bool(stores) and all(each.target and self._holds(routine, each.target) for each in stores)

    def _by_call(self, site: Site, call: Expr) -> Iterator[Read]:
        routine, name = site.routine, call.callee
        if call.receiver and self._holds(routine, call.receiver):
            is_itself = self._is_holder(routine, call.receiver)
            if name in ("get", "setdefault") and call.arguments:
                yield from [self._by_key(site, call.arguments[0], may_lack=True)] if is_itself else ()
            elif name == "pop" and self._is_dict and is_itself:
                yield Read(Needs.REMOVAL, site)
            elif name not in _UPKEEP:
                yield Read(Needs.SUM if name in _SUMS else Needs.ALL, site)
        for argument in call.arguments:
            if self._holds(routine, argument) and not self._is_followed(routine, call, argument):
                yield self._of_length(site) if name == "len" else Read(self._of_whole(site), site)

    def _is_followed(self, routine: Routine, call: Expr, argument: Expr) -> bool:
        """Whether it goes to a function of the user's, whose own reads are found."""
        callees = self._code.callees(routine, call)
        followed = (each in self._aliases.routines and argument in given.values() for each, given in callees)
        return bool(callees) and all(followed) and all(each.is_users for each, _ in callees)

    def _of_whole(self, site: Site) -> Needs:
        call = site.statement.value
        if call.callee in _PACKS:
            users = (each.value for each in site.routine.doing(Does.CALL) if each.value.receiver is call)
            call = next(users, call)
        return Needs.SUM if call.callee in _SUMS else Needs.ALL

    def _of_length(self, site: Site) -> Read:
        """A test such as `len(frames) >= 4` comes out the same while one item more than that is kept."""
        routine, statement = site
        for test in (node for each in routine.statements if each.line == statement.line for node in each.value.walk()):
            if test.op is Op.COMPARISON and statement.value in test.parts:
                other = next(part for part in test.parts if part is not statement.value)
                if (number := self._setting(routine, other)) is not None:
                    return Read(Needs.LATEST, site, number + (test.operator not in (">=", "<")))
        return Read(Needs.LENGTH, site)

    def _by_key(self, site: Site, key: Expr, *, may_lack: bool) -> Read:
        routine = site.routine
        if self._is_dict:
            if entries := self._entries_back(routine, key):
                return Read(Needs.LATEST, site, entries)
            return Read(Needs.LOOKUP if may_lack else Needs.ENTRY, site)
        start = key.parts[0] if key.op is Op.SLICE else key
        number = self._setting(routine, start)
        if number is not None and number < 0:
            return Read(Needs.LATEST, site, -number)
        if start.op is Op.UNARY and start.operator == "-":
            return Read(Needs.RECENT, site)
        if cursor := self._cursor(routine, start):
            return Read(Needs.UNCONSUMED, site, cursor=cursor)
        return Read(Needs.ALL if may_lack or number is not None or start.is_empty else Needs.POSITION, site)

    def _entries_back(self, routine: Routine, key: Expr) -> int:
        """How far a key can lie behind the newest, as in `round`, `t - 1` and `range(t - n, t)`. 0 if unknown."""
        key = routine.definition(key) or key
        if key.op is Op.ELEMENT and key.parts[0].callee == "range" and key.parts[0].arguments[1:]:
            key = key.parts[0].arguments[0]
            key = key.arguments[-1] if key.callee == "max" and key.arguments else key
        back = 0
        if key.operator == "-" and key.op is Op.ARITHMETIC:
            back = self._setting(routine, key.parts[1]) or -1
            key = key.parts[0]
        targets = (site.statement.target for site in self._stores)
        is_stored_under = key.name and all(each and each.parts[1].name == key.name for each in targets)
        # One name may stand for any of the requests that are under way, unless it is a counter.
        return back + 1 if self._stores and is_stored_under and (back or self._counts_up(routine, key)) else 0

    def _counts_up(self, routine: Routine, place: Expr) -> bool:
        stores = self._code.functions.stores(routine, place)
        return any(each.statement.value.operator == "+=" for each in stores)

    def _cursor(self, routine: Routine, start: Expr) -> str:
        """The name of an index that only moves forward, and that serves for nothing but the holder."""
        is_on_self = start.op is Op.ATTRIBUTE and start.parts[0].op is Op.LOCAL
        if not (is_on_self or start.op in VARIABLES) or not self._counts_up(routine, start):
            return ""
        for other in self._code.functions.mentioning(start.name) if is_on_self else [routine]:
            for statement in other.naming(start.name) if other.is_users else ():
                moves_it = statement.target is not None and statement.target.name == start.name
                if not moves_it and not any(self._is_holder(other, node) for node in statement.value.walk()):
                    return ""
        return f"{start.parts[0].name}.{start.name}" if is_on_self else start.name

    def _setting(self, routine: Routine, expr: Expr) -> int | None:
        """A whole number that does not change as the loop goes on."""
        for node in expr.walk():
            stores = self._code.functions.stores(routine, node) if node.name else []
            if node.op is Op.CALL or any(each.statement.loops or each.statement.is_augmented for each in stores):
                return None
        number = as_number(self._code.value(routine, expr))
        return number if type(number) is int else None

    def _is_switched_off(self, test: Test) -> bool:
        """A flag that is set a second time may be on by the time of the read."""
        operands = test.condition.test.walk(lambda node: node.parts if node.operator else ())
        is_set_once = all(len(self._code.functions.stores(test.routine, each)) < 2 for each in operands if each.name)
        return is_set_once and self._settings.is_never_passed(test)

    def _can_run(self, site: Site, depth: int = _MOST_CALLERS) -> bool:
        """False behind a flag that is off, and in a function of the user's that neither they nor a library call."""
        if any(map(self._is_switched_off, tests_of(site))):
            return False
        routine = site.routine
        function = self._code.functions.of(routine)
        is_special = function.name.startswith("__") or function.decorated or is_top_level(routine.code)
        if not depth or not routine.is_users or function.running or is_special or overrides_a_library(function):
            return True
        return any(self._can_run(each, depth - 1) for each, _ in self._code.functions.references(routine))
