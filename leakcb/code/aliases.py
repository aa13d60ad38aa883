"""Which expressions in the code stand for a holder, or for an object on the way to it.

The search starts from the names on the holder's path and follows assignments, arguments and return values. Where an
expression's present value can be read, its identity decides.
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

from leakcb.code.bytecode.routine import VARIABLES, Does, Expr, Op, Routine, Site, Statement
from leakcb.code.effort import STATEMENT_COST
from leakcb.code.functions import Function, FunctionKey, global_key
from leakcb.code.live_code import LiveCode
from leakcb.code.sighting import GLOBALS
from leakcb.code.values import UNREADABLE
from leakcb.heap import tree
from leakcb.heap.objects import is_a, of_class
from leakcb.heap.roots import Name
from leakcb.heap.tree import Node, Path
from leakcb.support import user_code

# Going through the result of one of these is going through its argument or its object.
_SAME_ELEMENTS = ("values", "items", "list", "tuple", "zip", "enumerate", "reversed", "iter")
_CODE_ATTRIBUTES = ("__code__", "gi_code", "cr_code", "ag_code")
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
        self, code: LiveCode, path: Path, nodes: list[Node], traced: Iterable[tuple[FunctionKey, str]]
    ) -> None:
        self.last = len(path) - 1
        self.innermost_name = max((at for at, label in enumerate(path) if word(label)), default=0)
        """The position of the last label that is a name. From there on the path goes through plain containers."""
        self.first_foreign = 1 + max((at for at, node in enumerate(nodes) if tree.is_users(node.example)), default=-1)
        """From this position on, the objects are not of the user's classes."""
        self.routines: list[Routine] = []
        """Those that can concern the holder."""
        self._code = code
        self._functions = code.functions
        self._path = path
        self._nodes = nodes
        self._variables: dict[FunctionKey, int] = {}
        self._attributes: dict[str, list[tuple[int, Any]]] = {}
        """By name, the position and the object that has the attribute."""
        self._getters: dict[str, int] = {}
        """The methods and properties that return something on the path."""
        self._entered: list[Routine] = []
        """The functions that are given something on the path."""
        for position, (label, node) in enumerate(zip(path, nodes, strict=False)):
            for each, owner in [(label, node.owner), *node.aliases]:
                self._note_label(each, owner, position)
        self._on_path = set(self._variables)
        for key, name in traced:
            if key == GLOBALS:
                self._variables[global_key(name)] = self.last
            elif function := self._functions.by_key.get(key):
                self._variables[self._functions.variable(function.code, name)] = self.last
        self._spread()

    def position(self, routine: Routine, expr: Expr) -> int | None:
        """None if the expression stands for nothing on the path."""
        self._code.effort.spend(1)
        if expr.op in VARIABLES:
            found = self._variables.get(self.key(routine, expr))
            return self._position_of_self(routine, expr) if found is None else found
        if expr.op is Op.ATTRIBUTE:
            return self._position_of_attribute(routine, expr)
        if expr.op is Op.ITEM and not expr.is_slicing:
            return self._inside(self.position(routine, expr.parts[0]), expr.parts[1])
        if expr.op is Op.ELEMENT:
            return self._inside(self._position_of_iterable(routine, expr.parts[0]), None)
        if expr.op in (Op.EITHER, Op.FIELD):
            return _first(self.position(routine, part) for part in expr.parts)
        return self._position_of_result(routine, expr) if expr.op is Op.CALL else None

    def attribute_named(self, routine: Routine, owner: Expr, name: Expr) -> Expr:
        """What `getattr(owner, name)` means. A name that is not constant may be the one on the path."""
        if name.op is Op.CONSTANT:
            return Expr(Op.ATTRIBUTE, name.value, (owner,))
        position = self.position(routine, owner)
        following = word(self._path[position + 1]) if position is not None and position < self.last else ""
        return Expr(Op.ATTRIBUTE, following, (owner,))

    def is_own(self, routine: Routine, place: Expr) -> bool:
        """Whether a store there replaces the object, and does not merely move a second name for it."""
        return place.op not in VARIABLES or self.key(routine, place) in self._on_path

    def is_collected(self, position: int) -> bool:
        """Whether the object there is one of many in a container."""
        return position > self.last or self._path[position] == tree.EVERY

    def concerns(self, site: Site, callee: Routine) -> bool:
        """False where a method is called, or handed on, as another object's than the one on the path."""
        self._code.effort.spend(STATEMENT_COST)
        named = [node for node in site.statement.value.walk() if node.name == callee.code.co_name]
        if not named and site.routine.is_users:
            # A string may name one of the user's own hooks, but is too little for a library's method.
            return callee.is_users
        owners = [node.parts[0] for node in named if node.op is Op.ATTRIBUTE]
        return not owners or any(self._may_be_on_path(site.routine, owner, callee) for owner in owners)

    def _may_be_on_path(self, routine: Routine, owner: Expr, callee: Routine) -> bool:
        if self.position(routine, owner) is not None:
            return True
        obj = self._steady_value(routine, owner)
        if obj is UNREADABLE:
            # Libraries' methods have names as common as `run` and `clear`, so the name alone is too little.
            return routine.is_users and callee.is_users and not self._is_never_made(routine, owner)
        if same_class := [node for node in self._nodes if type(node.example) is type(obj)]:
            return any(node.example is obj or node.count > 1 for node in same_class)
        is_plain = type(obj) in (list, dict, set) or is_a(obj, types.ModuleType)
        return not is_plain or tree.is_users(obj)

    def key(self, routine: Routine, variable: Expr) -> FunctionKey:
        if variable.op is Op.GLOBAL:
            return global_key(variable.name)
        return self._functions.variable(routine.code, variable.name)

    # The positions of the kinds of expression.

    def _inside(self, outer: int | None, key: Expr | None) -> int | None:
        """The position of an item of the container at `outer`."""
        if outer is None:
            return None
        if outer >= self.last:
            return self.last + 1
        label = self._path[outer + 1]
        is_other = key is not None and key.op is Op.CONSTANT and label not in (tree.EVERY, f"[{key.value!r}]")
        return outer + 1 if label.startswith("[") and not is_other else None

    def _position_of_result(self, routine: Routine, call: Expr) -> int | None:
        arguments = call.arguments
        if call.receiver and call.callee in ("get", "setdefault") and arguments:
            return self._inside(self.position(routine, call.receiver), arguments[0])
        if call.callee == "getattr" and len(arguments) > 1:
            return self.position(routine, self.attribute_named(routine, arguments[0], arguments[1]))
        if call.callee == "super" and routine.parameters:
            return self.position(routine, Expr(Op.LOCAL, routine.parameters[0]))
        return self._getters.get(call.callee)

    def _position_of_iterable(self, routine: Routine, expr: Expr) -> int | None:
        if expr.callee not in _SAME_ELEMENTS:
            return self.position(routine, expr)
        parts = [expr.receiver or expr.parts[0], *expr.arguments]
        return _first(self._position_of_iterable(routine, part) for part in parts)

    def _is_self(self, routine: Routine, expr: Expr) -> bool:
        return expr.op is Op.LOCAL and routine.parameters[:1] == (expr.name,) and self._functions.of(routine).is_method

    def _position_of_self(self, routine: Routine, expr: Expr) -> int | None:
        cls = self._functions.of(routine).cls
        if cls is None or not self._is_self(routine, expr):
            return None
        return max((at for at, node in enumerate(self._nodes) if is_a(node.example, cls)), default=None)

    def _position_of_attribute(self, routine: Routine, expr: Expr) -> int | None:
        base = expr.parts[0]
        on_self = self._is_self(routine, base)
        cls = self._functions.of(routine).cls
        for position, owner in self._attributes.get(expr.name, [])[::-1]:
            if _belongs_to(owner, cls) if on_self else self._may_be_at(routine, expr, position):
                return position
        if base.op is Op.GLOBAL and global_key(expr.name) in self._variables:  # It is like `module.name`.
            return self._variables[global_key(expr.name)]
        outer = self.position(routine, base)
        if outer is not None and outer < self.last and self._path[outer + 1] == f"[{expr.name!r}]":
            return outer + 1  # It is in a dict whose keys are read as attributes.
        if routine.is_users and (on_self or base.op is Op.ATTRIBUTE):
            obj = self._steady_value(routine, expr)
            if same := [at for at, node in enumerate(self._nodes) if node.example is obj]:
                return same[-1]
        return self._getters.get(expr.name)

    def _may_be_at(self, routine: Routine, attribute: Expr, position: int) -> bool:
        """For an attribute that has the name of the one at this position."""
        base = attribute.parts[0]
        if not routine.is_users and self.position(routine, base) is None:
            return False
        obj = self._steady_value(routine, attribute)
        if obj is UNREADABLE:
            return not self._is_never_made(routine, base)
        node = self._nodes[position]
        return obj is node.example or node.count != 1

    def _is_never_made(self, routine: Routine, expr: Expr) -> bool:
        """Whether it is a variable of a closure that does not exist, and so is some other object or none."""
        function = self._functions.of(routine)
        is_captured = expr.op is Op.LOCAL and expr.name in routine.code.co_freevars
        exists = function.live or function.running or (function.parent and function.parent.running)
        return is_captured and not exists and self.position(routine, expr) is None

    def _steady_value(self, routine: Routine, expr: Expr) -> Any:
        """The value of `a.b.c`, unless `a` stands for now one object and now another."""
        root = expr
        while root.op is Op.ATTRIBUTE:
            root = root.parts[0]
        stores = routine.stores(root)
        if root.op not in VARIABLES or len(stores) > 1 or any(each.loops for each in stores):
            return UNREADABLE
        return self._code.value(routine, expr)

    # Finding the aliases.

    def _note_label(self, label: Any, owner: Any, position: int) -> None:
        name = word(label)
        if isinstance(label, Name):
            if not label.scope:
                self._variables[global_key(name)] = position
            elif function := self._functions.by_key.get(label.scope):
                self._variables[self._functions.variable(function.code, name)] = position
        elif label.startswith(".<"):  # It is a variable of a closure or a generator.
            code = next(filter(None, (getattr(owner, each, None) for each in _CODE_ATTRIBUTES)), None)
            if code and name.isidentifier():
                self._variables[self._functions.variable(code, name)] = position
        elif name:
            self._attributes.setdefault(name, []).append((position, owner))

    def _spread(self) -> None:
        """Follow the statements until they give no new alias."""
        for _ in range(_MOST_ROUNDS):
            before = self._count()
            routines = [self._functions.routine(each) for each in self._candidates()]
            self.routines = list(dict.fromkeys(routines + self._entered))
            for routine in self.routines:
                self._code.effort.spend(STATEMENT_COST * len(routine.statements))
                for statement in routine.statements:
                    self._follow(routine, statement)
            if self._count() == before:
                break

    def _count(self) -> int:
        return len(self._variables) + len(self._getters) + len(self._entered)

    def _candidates(self) -> list[Function]:
        """The functions that can reach something on the path, going by their names alone."""
        functions = self._functions
        self._code.effort.spend(len(functions.by_key) // 4)
        global_names = [name for file, _, name in self._variables if not file]
        found = functions.with_outside_names([*self._attributes, *self._getters, *global_names])
        for name in {name for file, _, name in self._variables if file}:
            # A local's name means nothing outside of its function and that one's closures.
            using = functions.with_words([name])
            found += [each for each in using if functions.variable(each.code, name) in self._variables]
        found = [each for each in found if each.is_users]
        # Few libraries' methods matter, and the user's names mean nothing in them.
        innermost = self._path[self.innermost_name]
        is_local = isinstance(innermost, Name) or innermost.startswith(".<")
        found += (functions.with_words if is_local else functions.with_outside_names)([word(innermost)])
        if self._is_in_script():
            found = list(filter(self._may_know_script, found))
        found += [each for each in functions.by_key.values() if each.cls and is_a(self._nodes[-1].example, each.cls)]
        return sorted(found, key=lambda each: each.number)

    def _is_in_script(self) -> bool:
        """Whether the holder's innermost name is in the user's own files, and not in an installed package."""
        label = self._path[self.innermost_name]
        if isinstance(label, Name):
            return label.scope is not None and user_code.is_editable(label.scope.file)
        owner = self._nodes[self.innermost_name].owner
        methods = of_class(owner if is_a(owner, type) else type(owner), "__dict__").values()
        files = (each.__code__.co_filename for each in methods if type(each) is types.FunctionType)
        return any(map(user_code.is_editable, files))

    def _may_know_script(self, function: Function) -> bool:
        """An installed package reaches the script's objects by name only in the classes that they inherit from."""
        if not user_code.is_installed(function.code.co_filename):
            return True
        cls = function.cls or (function.parent.cls if function.parent else None)
        return any(_belongs_to(node.owner, cls) for node in self._nodes)

    def _follow(self, routine: Routine, statement: Statement) -> None:
        value = statement.value
        if statement.does is Does.CALL:
            if value.callee != "len" and any(self._carries(routine, each) for each in value.arguments):
                self._follow_arguments(routine, value)
        elif statement.target and statement.target.op in VARIABLES:
            # `for kept in (self.a, self.b)` gives a name to both.
            is_listed = value.op is Op.ELEMENT and value.parts[0].op is Op.COLLECTION
            values = value.parts[0].parts if is_listed else [value]
            for each in values:
                self._bind(routine, statement.target, self.position(routine, each))
        elif statement.does is Does.RETURN and value.op is Op.ATTRIBUTE and len(routine.statements) <= 2:
            is_getter = self._functions.of(routine).is_method and self._carries(routine, value)
            if is_getter:
                self._getters.setdefault(routine.code.co_name, self.position(routine, value) or 0)

    def _follow_arguments(self, routine: Routine, call: Expr) -> None:
        for callee, given in self._code.callees(routine, call):
            for name, argument in given.items():
                position = self.position(routine, argument)
                if position is None or position > self.last:
                    continue
                # A library's function is read only if it is given the holder itself by the user's code.
                if callee.is_users or (routine.is_users and position == self.last):
                    self._bind(callee, Expr(Op.LOCAL, name), position)
                    if callee not in self._entered:
                        self._entered.append(callee)

    def _carries(self, routine: Routine, expr: Expr) -> bool:
        """Whether it is the holder or an object on the way to it, and not one of its elements."""
        position = self.position(routine, expr)
        return position is not None and position <= self.last

    def _bind(self, routine: Routine, variable: Expr, position: int | None) -> None:
        if position is not None:
            self._variables.setdefault(self.key(routine, variable), position)


def _first(positions: Iterable[int | None]) -> int | None:
    return next((each for each in positions if each is not None), None)


def _belongs_to(owner: Any, cls: type | None) -> bool:
    """Whether a method of the class can have the owner's attributes on its `self`.

    An unknown class has no instance, since the walk would have made it known.
    """
    if cls is None:
        return False
    return is_a(owner, cls) or (is_a(owner, type) and type.__subclasscheck__(owner, cls))
