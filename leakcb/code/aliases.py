"""Which expressions in the code stand for a holder, or for an object on the way to it.

The search starts from the names on the holder's path and follows assignments, arguments and return values. Where an
expression's present value can be read, its identity decides.
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

from leakcb.code.bytecode.routine import Does, Expr, Op, Routine, Statement, Step
from leakcb.code.code_index import ACTION_COST, GLOBALS, CodeIndex, Function, FunctionKey, is_method, key_of
from leakcb.code.values import UNREADABLE
from leakcb.heap import tree
from leakcb.heap.objects import is_a
from leakcb.heap.roots import Name
from leakcb.heap.tree import Node, Path
from leakcb.support import user_code

# These give the same objects again, or those one level further in.
_SAME = ("values", "items", "list", "tuple", "zip", "enumerate", "reversed", "iter")
_LOOKUPS = ("get", "setdefault")
_MOST_ROUNDS = 4


def word(label: Any) -> str:
    """The identifier in a label: `x` for `.x`, `.<closure>.x` and `module.x`; nothing for `[0]`."""
    text = label.text if isinstance(label, Name) else label
    return "" if text.startswith("[") else str(text.rpartition(".")[2])


class Aliases:
    """A position is an index into the path. `last` is the holder's, and one more is that of its elements.

    `traced` has the variables that were seen to be the holder while the code ran.
    """

    def __init__(
        self, index: CodeIndex, path: Path, nodes: list[Node], traced: Iterable[tuple[FunctionKey, str]] = ()
    ) -> None:
        self.last = len(path) - 1
        self.innermost_name = max((index for index, label in enumerate(path) if word(label)), default=0)
        """The position of the last label that is a name. From there on the path goes through plain containers."""
        self.first_foreign = 1 + max((at for at, node in enumerate(nodes) if tree.is_users(node.example)), default=-1)
        """From this position on, the objects are not of the user's classes."""
        self.routines: list[Routine] = []
        """Those that can concern the holder."""
        self.own: set[FunctionKey] = set()
        """The variables on the path itself, whose next value takes the holder's place."""
        self._index, self._path, self._nodes = index, path, nodes
        self._variables: dict[FunctionKey, int] = {}
        self._attributes: dict[str, list[tuple[int, Any]]] = {}
        """By name, the position and the object that has the attribute."""
        self._results: dict[str, int] = {}
        """The functions and properties that return something on the path."""
        self._reached: dict[FunctionKey, Routine] = {}
        index.focus_on(nodes)
        for position, (label, node) in enumerate(zip(path, nodes, strict=False)):
            for each, owner in [(label, node.owner), *node.aliases]:
                self._name(each, owner, position)
        for key, name in traced:
            if key == GLOBALS:
                self._variables[("", 0, name)] = self.last
            elif key in index.functions:
                self._variables[index.variable(index.functions[key].code, name)] = self.last
        self._spread()

    def position(self, routine: Routine, expr: Expr) -> int | None:
        self._index.effort.spend(1)
        op, parts = expr.op, expr.parts
        if op is Op.LOCAL:
            found = self._variables.get(self._index.variable(routine.code, expr.value))
            return self._position_of_self(routine, expr) if found is None else found
        if op is Op.GLOBAL:
            return self._variables.get(("", 0, expr.value))
        if op is Op.ATTRIBUTE:
            return self._position_of_attribute(routine, expr)
        if op is Op.ITEM:
            return None if parts[1].op is Op.SLICE else self._inside(self.position(routine, parts[0]), parts[1])
        if op is Op.ELEMENT:
            return self._inside(self._position_of_iterable(routine, parts[0]), None)
        if op in (Op.EITHER, Op.FIELD):
            positions = (self.position(routine, part) for part in parts)
            return next((each for each in positions if each is not None), None)
        if op is not Op.CALL:
            return None
        if expr.receiver and expr.callee in _LOOKUPS and parts[1:]:
            return self._inside(self.position(routine, expr.receiver), parts[1])
        if expr.callee == "getattr" and parts[2:]:
            return self.position(routine, self.attribute_named(routine, parts[1], parts[2]))
        if expr.callee == "super" and routine.parameters:
            return self.position(routine, Expr(Op.LOCAL, routine.parameters[0]))
        return self._results.get(expr.callee)

    def attribute_named(self, routine: Routine, owner: Expr, name: Expr) -> Expr:
        """What `getattr(owner, name)` means. A name that is not constant may be the one on the path."""
        position = self.position(routine, owner)
        following = word(self._path[position + 1]) if position is not None and position < self.last else ""
        return Expr(Op.ATTRIBUTE, name.value if name.op is Op.CONSTANT else following, (owner,))

    def is_own(self, routine: Routine, place: Expr) -> bool:
        """Whether a store there replaces the object, and does not merely move a second name for it."""
        if place.op is Op.LOCAL:
            return self._index.variable(routine.code, place.value) in self.own
        return place.op is not Op.GLOBAL or ("", 0, place.value) in self.own

    def is_collected(self, position: int) -> bool:
        """Whether the object there is one of many in a container."""
        return position > self.last or self._path[position] == tree.EVERY

    def is_related(self, routine: Routine) -> bool:
        """Whether it is the user's code, or a library's that deals with the holder."""
        return user_code.is_user_file(routine.code.co_filename) or routine in self.routines

    def concerns(self, call: Step, callee: Routine) -> bool:
        """False where a method is called, or handed on, as another object's than the one on the path."""
        self._index.effort.spend(ACTION_COST)
        named = [node for node in call.action.value.walk() if node.name == callee.code.co_name]
        if not named and user_code.is_user_file(call.routine.code.co_filename):
            # A string may name one of the user's own hooks, but is too little for a library's method.
            return user_code.is_user_file(callee.code.co_filename)
        owners = [node.parts[0] for node in named if node.op is Op.ATTRIBUTE]
        return not owners or any(self._may_be_on_path(call.routine, owner, callee) for owner in owners)

    def _may_be_on_path(self, routine: Routine, owner: Expr, callee: Routine) -> bool:
        if self.position(routine, owner) is not None:
            return True
        obj = self._steady_value(routine, owner)
        twins = [node for node in self._nodes if type(node.example) is type(obj)]
        if obj is UNREADABLE:
            # Libraries' methods have names as common as `run` and `clear`, so the name alone is too little.
            is_users = all(user_code.is_user_file(each.code.co_filename) for each in (routine, callee))
            return is_users and not self._is_never_made(routine, owner)
        is_plain = type(obj) in (list, dict, set) or is_a(obj, types.ModuleType)
        return any(node.example is obj or node.count > 1 for node in twins) or (
            not twins and (not is_plain or tree.is_users(obj))
        )

    def _name(self, label: Any, owner: Any, position: int) -> None:
        name, key = word(label), None
        if isinstance(label, Name):
            function = self._index.functions.get(label.scope) if label.scope else None
            if function:
                key = self._index.variable(function.code, name)
            elif not label.scope:
                key = ("", 0, name)
        elif label.startswith(".<"):
            codes = (getattr(owner, each, None) for each in ("__code__", "gi_code", "cr_code", "ag_code"))
            key = (
                next((self._index.variable(code, name) for code in codes if code), None)
                if name.isidentifier()
                else None
            )
        elif name:
            self._attributes.setdefault(name, []).append((position, owner))
        if key:
            self._variables[key] = position
            self.own.add(key)

    def _inside(self, outer: int | None, key: Expr | None) -> int | None:
        if outer is None or outer >= self.last:
            return None if outer is None else self.last + 1
        label = self._path[outer + 1]
        is_other = key is not None and key.op is Op.CONSTANT and label not in (tree.EVERY, f"[{key.value!r}]")
        return outer + 1 if label.startswith("[") and not is_other else None

    def _position_of_iterable(self, routine: Routine, expr: Expr) -> int | None:
        if expr.callee not in _SAME:
            return self.position(routine, expr)
        found = (
            self._position_of_iterable(routine, part) for part in [expr.receiver or expr.parts[0], *expr.parts[1:]]
        )
        return next((each for each in found if each is not None), None)

    def _position_of_self(self, routine: Routine, expr: Expr) -> int | None:
        function = self._index.function(routine)
        if routine.parameters[:1] != (expr.value,) or not function.cls or not is_method(function):
            return None
        fitting = [index for index, node in enumerate(self._nodes) if is_a(node.example, function.cls)]
        return fitting[-1] if fitting else None

    def _position_of_attribute(self, routine: Routine, expr: Expr) -> int | None:
        base, function = expr.parts[0], self._index.function(routine)
        on_self = base.op is Op.LOCAL and routine.parameters[:1] == (base.value,) and is_method(function)
        owners = self._attributes.get(expr.name, [])
        for position, owner in owners[::-1]:
            if on_self and function.cls:
                if is_a(owner, function.cls) or (is_a(owner, type) and type.__subclasscheck__(owner, function.cls)):
                    return position
            elif on_self:
                continue  # Its class would be known if the owner were one of its instances.
            elif user_code.is_user_file(routine.code.co_filename) or self.position(routine, base) is not None:
                node, obj = self._nodes[position], self._steady_value(routine, expr)
                if obj is UNREADABLE and self._is_never_made(routine, base):
                    continue
                if obj is UNREADABLE or obj is node.example or node.count != 1:
                    return position
        if not on_self and base.op is Op.GLOBAL and (found := self._variables.get(("", 0, expr.value))) is not None:
            return found  # `module.name`
        outer = self.position(routine, base)
        if outer is not None and outer < self.last and self._path[outer + 1] == f"[{expr.value!r}]":
            return outer + 1  # a dict whose keys are read as attributes
        if user_code.is_user_file(routine.code.co_filename) and (on_self or base.op is Op.ATTRIBUTE):
            obj = self._steady_value(routine, expr)
            same = [index for index, node in enumerate(self._nodes) if node.example is obj]
            if same:
                return same[-1]
        return self._results.get(expr.value)

    def _is_never_made(self, routine: Routine, expr: Expr) -> bool:
        """Whether it is a variable of a closure that does not exist, and so is some other object or none."""
        function = self._index.function(routine)
        is_captured = expr.op is Op.LOCAL and expr.value in routine.code.co_freevars
        exists = function.live or function.running or (function.parent and function.parent.running)
        return is_captured and not exists and self.position(routine, expr) is None

    def _steady_value(self, routine: Routine, expr: Expr) -> Any:
        """The value of `a.b.c`, unless `a` stands for now one object and now another."""
        root = expr
        while root.op is Op.ATTRIBUTE:
            root = root.parts[0]
        stores = routine.stores(root.op, root.value) if root.op in (Op.LOCAL, Op.GLOBAL) else None
        if stores is None or len(stores) > 1 or any(each.loops for each in stores):
            return UNREADABLE
        return self._index.value(routine, expr)

    def _spread(self) -> None:
        for _ in range(_MOST_ROUNDS):
            before = len(self._variables) + len(self._results) + len(self._reached)
            found = self._candidates()
            self.routines = list(
                {**{key_of(each.code): self._index.routine(each) for each in found}, **self._reached}.values()
            )
            for routine in self.routines:
                self._index.effort.spend(ACTION_COST * len(routine.actions))
                for action in routine.actions:
                    self._follow(routine, action)
            if len(self._variables) + len(self._results) + len(self._reached) == before:
                break

    def _candidates(self) -> list[Function]:
        """The functions that can reach something on the path, going by their names alone."""
        index = self._index
        global_names = [name for file, _, name in self._variables if not file]
        found = index.with_words([*self._attributes, *self._results, *global_names])
        for name in {name for file, _, name in self._variables if file}:
            # A local's name means nothing outside of its function and that one's closures.
            found += [each for each in index.with_words([name]) if index.variable(each.code, name) in self._variables]
        found = [each for each in found if user_code.is_user_file(each.code.co_filename)]
        # Few libraries' methods matter, and the user's names mean nothing in them.
        found += index.with_words([word(label) for label in self._path if word(label)][-1:])
        index.effort.spend(len(index.functions) // 4)
        found += [each for each in index.functions.values() if each.cls and is_a(self._nodes[-1].example, each.cls)]
        return sorted(found, key=lambda each: each.number)

    def _follow(self, routine: Routine, action: Statement) -> None:
        value, target = action.value, action.target
        if action.does is Does.CALL:
            if any(self._carries(routine, part) for part in value.parts[1:]) and value.callee != "len":
                for callee, given in self._index.callees(routine, value):
                    for name, argument in given.items():
                        if self._carries(routine, argument) and self._is_worth_entering(callee, routine, argument):
                            self._bind(callee, Expr(Op.LOCAL, name), self.position(routine, argument))
                            self._reached[key_of(callee.code)] = callee
        elif action.does is Does.STORE and target and target.op in (Op.LOCAL, Op.GLOBAL):
            each = value.parts[0].parts if value.op is Op.ELEMENT and value.parts[0].op is Op.COLLECTION else [value]
            for part in each:  # `for kept in (self.a, self.b)` names both
                self._bind(routine, target, self.position(routine, part))
        elif action.does is Does.RETURN and value.op is Op.ATTRIBUTE and len(routine.actions) <= 2:
            is_getter = is_method(self._index.function(routine)) and self._carries(routine, value)
            if is_getter:
                self._results.setdefault(routine.code.co_name, self.position(routine, value) or 0)

    def _carries(self, routine: Routine, expr: Expr) -> bool:
        position = self.position(routine, expr)
        return position is not None and position <= self.last

    def _is_worth_entering(self, callee: Routine, routine: Routine, argument: Expr) -> bool:
        """A library's function is read only if it is given the holder itself by the user's code."""
        if user_code.is_user_file(callee.code.co_filename):
            return True
        return user_code.is_user_file(routine.code.co_filename) and self.position(routine, argument) == self.last

    def _bind(self, routine: Routine, place: Expr, position: int | None) -> None:
        if position is not None:
            key = self._index.variable(routine.code, place.value) if place.op is Op.LOCAL else ("", 0, place.value)
            self._variables.setdefault(key, position)
