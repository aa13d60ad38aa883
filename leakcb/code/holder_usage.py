"""What the code does with a holder: where it grows, and what could bound or clear it. It needs no source."""

from __future__ import annotations

import argparse
import types
from collections import deque
from dataclasses import dataclass

from leakcb.code import flow, source
from leakcb.code.aliases import Aliases
from leakcb.code.bytecode.routine import Does, Expr, Op, Routine, Step
from leakcb.code.call_paths import CallPath, CallPaths, Test, tests_of
from leakcb.code.code_index import CodeIndex
from leakcb.code.limits import Limit, LimitFinder
from leakcb.code.sighting import Sighting
from leakcb.code.uses import Effect, Use, UseFinder, adds_to_container
from leakcb.code.values import UNREADABLE, class_attribute, shape_of
from leakcb.heap import objects, tree
from leakcb.heap.objects import is_a
from leakcb.heap.tree import Node, Path
from leakcb.model.findings import Location
from leakcb.support import user_code
from leakcb.support.frames import Line

_MOST_FOLLOWED = 32
_GROWTH = (Effect.GROWS, Effect.JOINS)
_REMOVALS = (Effect.SHRINKS, Effect.RESETS, Effect.TRIMS)
_SETTINGS = (types.SimpleNamespace, argparse.Namespace, dict, types.ModuleType)


@dataclass(frozen=True)
class Removal:
    """One way in which the code can take from the holder, with the limits that decide when it does."""

    line: Line
    limits: tuple[Limit, ...]
    whole: bool
    """Whether it leaves nothing, so that the holder's size must fall whenever it runs."""
    up_to_library: bool = False
    """Whether a test in a library decides if it runs."""


@dataclass(frozen=True)
class HolderUsage:
    """It refers to code alone, so it may be kept between inspections."""

    sites: tuple[Location, ...] = ()
    """The user's lines that add to it, likeliest first."""
    carried_at: tuple[Location, ...] = ()
    """The lines that compute it from itself."""
    sums: frozenset[int] = frozenset()
    """The numbers of the lines that add to it with `+=`."""
    limits: tuple[Limit, ...] = ()
    """The tests that measure it, or that could stop its growth."""
    removals: tuple[Removal, ...] = ()
    disabled: bool = False
    """Whether there is code to clear it that a fixed setting keeps from running."""
    understood: bool = False
    """Whether the code that adds to it was found, and none that could not be read is given the holder."""
    unread: bool = False
    """Whether there was too much code to read. Nothing else is then known, so there may be a bound."""
    fills: bool = False
    """Whether the sites give a field to records that are already there."""
    joins: bool = False
    memo: bool = False
    keyed_by_shape: bool = False
    conditional: bool = False
    read_whole: bool = False
    detached: bool = False
    backpropagated: bool = False
    spent: bool = False
    """Whether the step that adds to it also runs backward."""
    attended: bool = False
    keyed: bool = False
    """Whether it is stored into by key, which adds nothing once the keys repeat."""
    table: bool = False
    """Keyed, and read as well."""
    discards_result: bool = False
    """Whether the line that was seen to add to it throws away what its call returns, such as a hook's handle."""
    stores_where_seen: bool = False
    """Whether that line adds to a container itself, and does not merely call what does."""

    @property
    def all_limits(self) -> list[Limit]:
        found = [*self.limits, *(limit for removal in self.removals for limit in removal.limits)]
        return list({limit.key: limit for limit in found[::-1]}.values())[::-1]

    @property
    def bounded(self) -> bool:
        """Whether the code compares its size with anything, for callers that cannot watch how that turns out."""
        return self.unread or any(limit.measures for limit in self.all_limits)

    @property
    def cleared(self) -> bool:
        return any(not any(limit.measures for limit in removal.limits) for removal in self.removals)


class UsageReader:
    """Reads the code for one holder. `users` says whether the holder is the user's own, and not a library's.

    `field` is the label of the part of its elements that grows, where their number stays the same.
    """

    def __init__(
        self, index: CodeIndex, path: Path, nodes: list[Node], seen: Sighting, *, users: bool, field: str
    ) -> None:
        self._index, self._holder, self._seen, self._users = index, nodes[-1].example, seen, users
        self._field = field
        self._aliases = aliases = Aliases(index, path, nodes, seen.aliases)
        self._finder = UseFinder(index, aliases, is_sequence=is_a(self._holder, (list, deque)), users=users)
        self._limits = LimitFinder(index, aliases, self._finder, seen.ran)
        self._call_paths = CallPaths(index, aliases.concerns, seen.ran)

    def read(self) -> HolderUsage:
        index, uses = self._index, self._finder.all()
        growth = self._growth(uses)
        steps = [use.step for use in growth]
        own = [step for step in steps if _is_users(step)]
        fills = self._filling() if self._field and not own else []
        carried = [use.step for use in uses if use.effect is Effect.CARRIES and self._may_repeat(use.step)]
        reads = [use for use in uses if use.effect is Effect.READS and _is_users(use.step)]
        loads = [
            use for use in uses if use.effect in (Effect.READS, Effect.FETCHES, Effect.CALLS) and _is_users(use.step)
        ]
        keyed = [use for use in growth if use.subject.op is Op.ITEM and use.step.action.target is use.subject]
        keyed = [use for use in keyed if not use.step.action.is_augmented]
        call_paths = [
            (use, call_path) for use in uses if use.effect in _REMOVALS for call_path in self._ways_to_removal(use)
        ]
        removals = [
            self._removal(use, call_path) for use, call_path in call_paths if not any(map(self._is_shut, call_path))
        ]
        limits = self._growth_limits(growth)
        return HolderUsage(
            sites=_locations(own or fills),
            fills=bool(fills),
            carried_at=_locations(carried),
            sums=frozenset(step.action.line for step in own if step.action.is_augmented),
            limits=limits,
            removals=tuple(
                {
                    (each.line, each.up_to_library, *(limit.key for limit in each.limits)): each for each in removals
                }.values()
            ),
            disabled=len(removals) < len(call_paths),
            understood=bool(steps) and not any(map(self._escapes, reads)),
            joins=any(use.effect is Effect.JOINS for use in uses),
            memo=bool(growth) and all(map(self._is_memo, growth)),
            keyed_by_shape=any(_has_shape_key(use.step.routine, use.subject.parts[1]) for use in keyed),
            conditional=any(not each.ends_loop for step in own for each in step.action.conditions),
            read_whole=any(self._is_afterwards(use.step, steps) for use in reads),
            detached=any(use.effect is Effect.DETACHES and self._may_repeat(use.step) for use in uses),
            backpropagated=any(flow.feeds_backward(index, use.step, use.subject) for use in loads[:_MOST_FOLLOWED]),
            spent=bool(own) and all(flow.has_own_backward(index, step) for step in own),
            attended=any(flow.is_attended(index, use.step, use.subject) for use in reads[:_MOST_FOLLOWED]),
            keyed=bool(keyed),
            table=bool(keyed) and (bool(reads) or any(use.effect is Effect.FETCHES for use in uses)),
            discards_result=any(step.action.discarded for step in self._on_line(self._seen.line)[-1:]),
            stores_where_seen=any(adds_to_container(step.action) for step in self._on_line(self._seen.line)),
        )

    def _growth(self, uses: list[Use]) -> list[Use]:
        growth = [use for use in uses if use.effect in _GROWTH and self._may_repeat(use.step)]
        if not any(_is_users(use.step) for use in growth):
            if seen := self._on_line(self._seen.line)[-1:]:
                growth += [Use(Effect.GROWS, step, step.action.value) for step in seen]
            elif not self._users or type(self._holder) is objects.LRU_CACHE:
                # `metric(x)`, `cached(x)`: the library's object grows by being used.
                calls = [use for use in uses if use.effect is Effect.CALLS and self._may_repeat(use.step)]
                calls = [use for use in calls if use.step.action.value.parts[1:]] or calls
                growth += calls if len(calls) == 1 else []
        return growth

    def _on_line(self, line: Line | None) -> list[Step]:
        """The calls and stores on a line."""
        self._index.effort.spend(len(self._index.functions))
        functions = [each for each in self._index.functions.values() if line and each.code.co_filename == line[0]]
        functions = [each for each in functions if line and any(line[1] == at for _, _, at in each.code.co_lines())]
        steps = (Step(routine, each) for routine in map(self._index.routine, functions) for each in routine.actions)
        return [step for step in steps if step.line == line and step.action.does in (Does.CALL, Does.STORE)]

    def _may_repeat(self, step: Step) -> bool:
        function = self._index.function(step.routine)
        if function.code.co_name == "__init__":  # It repeats for what the instances share, such as a registry.
            places = step.action.target or step.action.value.receiver or step.action.value
            return set(step.routine.parameters[:1]).isdisjoint(places.names())
        if not _is_users(step):
            return not self._call_paths.runs_once(function)
        return bool(step.action.loops) or not (
            function.code.co_name == "<module>" or self._call_paths.runs_once(function)
        )

    def _growth_limits(self, growth: list[Use]) -> tuple[Limit, ...]:
        """A counter is a limit only if every way to the growth has one."""
        # A library also compares lengths to check indices and arguments.
        routines = [each for each in self._aliases.routines if _is_users_code(each)]
        found = [limit for step, limit in self._limits.measuring(routines) if self._call_paths.to(step)]
        seen = [use for use in growth if use.step.line == self._seen.line]
        call_paths = [(use, call_path) for use in seen or growth for call_path in self._call_paths.to(use.step)]
        call_paths = call_paths or [(use, tests_of(use.step)) for use in seen or growth]
        guards = [self._limits.on_growth(use, call_path) for use, call_path in call_paths]
        found += [limit for each in guards for limit in each if all(guards) or limit.measures]
        return tuple({limit.key: limit for limit in found}.values())

    def _ways_to_removal(self, use: Use) -> list[CallPath]:
        routine, place = use.step.routine, use.subject
        is_variable = (
            use.effect is Effect.RESETS and place.op is Op.LOCAL and place.value not in routine.code.co_freevars
        )
        call_paths = self._call_paths.to_own_variable(use.step) if is_variable else self._call_paths.to(use.step)
        return [
            call_path
            for call_path in call_paths
            if use.effect is not Effect.RESETS or not any(map(self._asks_if_unset, call_path))
        ]

    def _removal(self, use: Use, call_path: CallPath) -> Removal:
        limits = {limit.key: limit for limit in self._limits.on_removal(use, call_path)}
        whole = use.effect is Effect.RESETS or use.step.action.value.callee == "clear"
        return Removal(
            use.step.line, tuple(limits.values()), whole, not all(_is_users_code(it.routine) for it in call_path)
        )

    def _asks_if_unset(self, test: Test) -> bool:
        """`if x is None: x = ...` sets a holder up, and never clears it."""
        expr, needed = test.condition.test, test.condition.needed
        if expr.callee == "hasattr" or expr.value in ("in", "not in"):
            return needed is (expr.value == "not in")
        asked = expr.parts[0] if expr.op is Op.COMPARISON and expr.value in ("is", "is not") else expr
        is_unset = needed == (expr.value == "is") if asked is not expr else not needed
        return is_unset and self._aliases.position(test.routine, asked) is not None

    def _is_shut(self, test: Test) -> bool:
        """Whether the test depends only on settings that nothing changes, and comes out the wrong way."""
        routine, (expr, needed, necessary, *_) = test
        if not necessary or self._index.values.truth(expr, self._index.scope(routine)) in (None, needed):
            return False
        return self._is_fixed(routine, expr)

    def _is_fixed(self, routine: Routine, expr: Expr) -> bool:
        index = self._index
        if expr.op in (Op.CONSTANT, Op.COMPARISON, Op.UNARY, Op.ARITHMETIC):
            return all(self._is_fixed(routine, part) for part in expr.parts)
        if not expr.name or type(index.value(routine, expr)) not in (bool, int, float, str, type(None)):
            return False
        stores = index.stores(routine, expr)
        if expr.op is Op.ATTRIBUTE:
            owner = index.value(routine, expr.parts[0])
            if type(class_attribute(type(owner), expr.value)) is property:
                return False
            bases = objects.of_class(type(owner), "__mro__")[:-1]
            is_users = tree.is_users(owner) and (bool(stores) or all(map(tree.is_users, bases)))
            if not (is_users or is_a(owner, _SETTINGS)):
                return False
        elif expr.op is Op.LOCAL and expr.value not in routine.code.co_freevars:
            # Each call has its own variables, so only those of the call that runs the loop are fixed.
            function = index.function(routine)
            if not any(any(call.line in loop for loop in _loops(routine)) for call in function.running):
                return False
        return not any(
            store.action.loops
            or self._call_paths.to_own_variable(store)
            or ((expr.op is not Op.LOCAL or store.routine is not routine) and self._call_paths.to(store))
            for store in stores
        )

    def _escapes(self, use: Use) -> bool:
        """Whether the holder is handed, again and again, to unread code that could take from it."""
        routine, action = use.step
        if action.does is not Does.CALL or action.value.receiver is use.subject or shape_of(self._holder):
            return False
        is_known = self._index.value(routine, action.value.parts[0]) is not UNREADABLE
        return not is_known and not self._index.callees(routine, action.value) and bool(self._call_paths.to(use.step))

    def _is_memo(self, use: Use) -> bool:
        """Whether it stores a value only where the key is missing."""
        routine, action = use.step
        if action.value.callee == "setdefault" and action.does is Does.CALL:
            return not any(each.value.receiver is action.value for each in routine.actions)
        tests = (each.test for each in action.conditions)
        tests = (test for test in tests if test.op is Op.RAISES or test.value in ("in", "not in", "is", "is not"))
        names = {name for test in tests for name in test.names()}
        # The variable in the test may have a second store, of the value that was just computed.
        asked = [store.value for name in names for store in routine.stores(Op.LOCAL, name)]
        asks = use.subject.op is Op.ITEM and any(
            use.subject.parts[0].name in found for found in (names, *(each.names() for each in asked))
        )
        return asks and action.target is use.subject and not action.is_augmented

    def _filling(self) -> list[Step]:
        """The stores that put the growing field into the holder's records."""
        name = self._field.strip(".[]'\"")
        steps = (Step(routine, action) for routine in self._index.mentioning([name]) for action in routine.actions)
        places = ((step, step.action.target) for step in steps if _is_users(step) and self._may_repeat(step))
        return [
            step
            for step, place in places
            if place and (place.name if place.op is Op.ATTRIBUTE else place.parts and place.parts[-1].value) == name
        ]

    def _with_callers(self, steps: list[Step], depth: int = 2) -> list[Step]:
        """The steps, and the calls that lead to them from within the same round of a loop."""
        inner = (step for step in steps if not step.action.loops)
        routines = dict.fromkeys(step.routine for step in inner)
        callers = [mention for routine in routines for mention, called in self._index.references(routine) if called]
        self._index.effort.spend(len(callers))
        return steps + (self._with_callers(callers, depth - 1) if depth and callers else [])

    def _is_only_called_in(self, routine: Routine, rounds: list[Step], depth: int = 2) -> bool:
        references = self._index.references(routine)
        self._index.effort.spend(len(references) * len(rounds) // 8)
        return bool(references and not self._index.function(routine).running) and all(
            called
            and (_is_beside(call, rounds) or (depth and self._is_only_called_in(call.routine, rounds, depth - 1)))
            for call, called in references
        )

    def _is_afterwards(self, read: Step, growth: list[Step]) -> bool:
        """Whether a read comes after the gathering, and not at each step of it."""
        routine, action = read
        self._index.effort.spend(len(growth))
        if _is_beside(read, growth) or (action.does is Does.CALL and action.loops):
            return False
        if self._index.references(routine):
            rounds = [step for step in self._with_callers(growth) if step in growth or step.action.loops]
            return not self._is_only_called_in(routine, rounds)
        # A method that nothing calls reads nothing.
        function = self._index.function(routine)
        return bool(
            function.running or self._call_paths.to(read) or (function.cls and self._call_paths.runs_once(function))
        )


def _is_beside(step: Step, others: list[Step]) -> bool:
    """Whether it is in the same function and loop as one of the others."""
    return any(each.routine is step.routine and each.action.loops[:1] == step.action.loops[:1] for each in others)


def _loops(routine: Routine) -> set[frozenset[int]]:
    return {loop for action in routine.actions for loop in action.loops}


def _is_users(step: Step) -> bool:
    return _is_users_code(step.routine)


def _is_users_code(routine: Routine) -> bool:
    return user_code.is_user_file(routine.code.co_filename)


def _locations(steps: list[Step]) -> tuple[Location, ...]:
    return tuple(source.location(*line) for line in sorted({step.line for step in steps if _is_users(step)}))


def _has_shape_key(routine: Routine, key: Expr, hops: int = 2) -> bool:
    names = [node.value for node in key.walk() if node.op is Op.LOCAL]
    definitions = [store.value for name in names for store in routine.stores(Op.LOCAL, name)] if hops else []
    is_shape = any(node.op is Op.ATTRIBUTE and node.value in ("shape", "size") for node in key.walk())
    return is_shape or any(_has_shape_key(routine, each, hops - 1) for each in definitions)
