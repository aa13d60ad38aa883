"""Goes through the variables of a stopped step in the order that gives the best names, and ends with the idle ones.

A storage goes to the first variable that reaches it, so what is left for the idle ones is what dropping them frees.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from leakcb.code.liveness import Need
from leakcb.heap import graphs, tensors, tree
from leakcb.heap.inventory import ACTIVATIONS, TEMPORARIES, Inventory, ModuleEntry, Root, Trail
from leakcb.heap.objects import Kind, Reader, is_a, of_class
from leakcb.oom import result_use
from leakcb.oom.activations import Attributor
from leakcb.oom.calls import Calls, is_trainers, is_users, module_of, variable
from leakcb.support import frames, user_code
from leakcb.support.frames import Call

_TRAINERS_OWN = "the Trainer's "
_BARREN = (Kind.ATOM, Kind.BUFFER, Kind.STOP, Kind.CLASS, Kind.FUNCTION)
# So many idle variables are searched for the memory of another, each for this long, and count with this part of it.
_MOST_COMPARED, _SECONDS_TO_COMPARE, _SHARED_PART = 24, 0.02, 0.1
# The source is read for the uses of so many variables with a graph.
_MOST_READ = 24


@dataclass(frozen=True, eq=False)
class Variable:
    """The tag of a root. `call` is None for a global of a module that is not running."""

    name: str
    call: Call | None = None
    need: Need = Need.NOW
    in_step: bool = False
    """Whether this step has made it."""

    @property
    def idle(self) -> bool:
        return self.need is not Need.NOW and not self.in_step


class Survey:
    """Use under `paused()`. Without `in_depth` nothing is idle, and no graph is touched."""

    def __init__(
        self, calls: Calls, seeds: Mapping[str, object], error: BaseException | None, seconds: float, *, in_depth: bool
    ) -> None:
        self.calls, self._in_depth = calls, in_depth
        self._reader = Reader()
        own = list(self._users_roots())
        self.inventory = inventory = Inventory(seconds, [error, error.__traceback__] if error else ())
        inventory.aliases = {id(root.value): root.name for root in reversed(own) if root.name != "self"}
        idle = [root for root in own if root.tag.idle]
        self._idle = idle
        if not seeds and (trainer := calls.trainer) is not None:
            seeds = {"model": inventory.reader.variables(trainer).get("model"), "trainer": trainer}
        given = [Root(name, value, tag=Variable(name)) for name, value in seeds.items()]
        live = [root for root in (*given, *own) if not root.tag.idle and root.name not in ("self", "trainer")]
        for root in _outermost_modules(live):
            inventory.add([root], libraries=False)
        inventory.add(live, libraries=False)
        inventory.add([root for root in own if root.name == "self"], libraries=False)
        trainers = [root for root in (*given, *own) if root.name == "trainer" and not root.tag.idle]
        inventory.add(trainers, libraries=False)
        inventory.add([])
        for root in self._libraries_roots():  # An outer call has the better name for what it passed inwards.
            inventory.add([root])
        forwards = (inventory.modules.get(id(variable(call, "self"))) for call in reversed(calls.forwards))
        self.running: ModuleEntry | None = next(filter(None, forwards), None)
        attributor = Attributor(inventory, self.running, after_error=error is not None)
        self.graphs = attributor.graphs
        heads, seen = self._heads(0), len(inventory.tensors)
        if step := [head for head in heads if _is_steps(head[1])]:
            attributor.add_step(step[::-1], self._cut_off(step))
        attributor.add_kept([head for head in heads if not _is_steps(head[1])])
        in_use = len(inventory.optimizers)
        for root in _outermost_modules(idle):
            inventory.add([root], libraries=False)
        inventory.add(idle)
        del inventory.optimizers[in_use:]  # An optimizer that an earlier stage has left needs no more state.
        attributor.add_kept(self._heads(seen))
        self._name_the_unnamed()

    def sharing(self, root: Root) -> list[Root]:
        """The other idle variables that keep the memory of this one alive."""
        own = {key for key, held in self.inventory.held.items() if held.trail.root is root}
        found = []
        for other in self._idle[:_MOST_COMPARED]:
            if other is not root:
                reached = Inventory(_SECONDS_TO_COMPARE)
                reached.add([other])
                heads = (head for head, _ in reached.tensors[:1] if tensors.has_graph(head))
                leaves = (each for head in heads for each in graphs.leaves_of(head))
                keys = {*reached.held, *(held.key for leaf in leaves for held in self.inventory.of(leaf))}
                shared = sum(self.inventory.held[key].size for key in keys & own)
                if shared > _SHARED_PART * sum(self.inventory.held[key].size for key in own):
                    found.append(other)
        return found

    def _heads(self, start: int) -> list[tuple[torch.Tensor, Trail]]:
        return [each for each in self.inventory.tensors[start:] if self._in_depth and tensors.has_graph(each[0])]

    def _cut_off(self, heads: list[tuple[torch.Tensor, Trail]]) -> dict[int, str]:
        calls, found = self.calls, {}
        start = calls.depth_of(calls.forwards[0]) if calls.forwards else len(calls.all)
        inside = {id(call) for call in calls.all[start:]}
        if result_use.is_forward_cut_off(calls):
            found = {id(head): "" for head, trail in heads if id(trail.root.tag.call) in inside}
        own = [(head, trail.root.tag) for head, trail in heads if not (trail.depth or trail.library)]
        for head, tag in own[:_MOST_READ]:
            if tag.call and id(tag.call) not in inside and result_use.is_variable_cut_off(tag.name, tag.call, calls):
                found[id(head)] = tag.name
        return found

    def _name_the_unnamed(self) -> None:
        """What the step has made and nothing has saved goes by its module, unless the user has a name for it."""
        for held in self.inventory.held.values():
            if held.kind == tree.TENSORS and held.holder == TEMPORARIES:
                held.kind = ACTIVATIONS if held.has_graph and self.running else TEMPORARIES
                if self.running and held.has_graph:
                    held.holder, held.module = self.running.layer.path, self.running

    def _users_roots(self) -> Iterator[Root]:
        calls, spaces = self.calls, set()
        for index, call in enumerate(calls.all):
            if not is_users(call):
                continue
            whole = self._in_depth and index >= calls.step_start
            if id(call.namespace) not in spaces:
                spaces.add(id(call.namespace))
                yield from self._globals(call)
            for name, value in call.variables:
                shared = name in call.code.co_freevars or name == "self" or self._is_barren(value)
                yield Root(name, value, tag=self._variable(name, call, whole=whole, shared=shared))
        for module in user_code.loaded_modules()[1]:
            space = user_code.namespace(sys.modules.get(module))
            prefix = "" if module == "__main__" else f"{module.rpartition('.')[2]}."
            for name, value in _named(space) if id(space) not in spaces else ():
                yield Root(prefix + name, value, tag=Variable(name))
        for call in (call for thread in frames.other_threads_calls() for call in thread):
            yield from (Root(name, value, tag=Variable(name)) for name, value in call.variables)

    def _globals(self, call: Call) -> Iterator[Root]:
        """Only a script's or a cell's own code shows when a global is needed; any function may read it at any time."""
        named, is_top = _named(call.namespace), call.code.co_name.startswith(("<module", "<cell"))
        mentioned = _names_in_functions([value for _, value in named]) if is_top else set()
        for name, value in named:
            shared = not is_top or name in mentioned or self._is_barren(value)
            yield Root(name, value, tag=self._variable(name, call, whole=False, shared=shared))

    def _is_barren(self, value: object) -> bool:
        """Whether it is of a kind that nobody would delete to free memory, so that its uses need not be read."""
        return self._reader.shape(value).kind in _BARREN

    def _variable(self, name: str, call: Call, *, whole: bool, shared: bool) -> Variable:
        if not self._in_depth or shared:
            return Variable(name, call, in_step=whole and name != "self")
        stopped = self.calls.stopped(call)
        innermost = not whole and self.calls.all[self.calls.step_start - 1] is call
        # A variable that an inner function's own loop has left from its last round is not this step's.
        in_step = whole or (innermost and stopped.is_from_this_round(name))
        return Variable(name, call, stopped.need(name), in_step)

    def _libraries_roots(self) -> Iterator[Root]:
        for index, call in enumerate(self.calls.all):
            if not is_users(call) and not module_of(call).startswith(("runpy", "IPython.", "_pytest.", "pluggy.")):
                in_step = index >= self.calls.step_start
                for name, value in call.variables:
                    label = f"{_TRAINERS_OWN}{name}" if is_trainers(call) else TEMPORARIES
                    if name == "self" and is_trainers(call):
                        yield Root("the Trainer", value, tag=Variable(name))
                    else:
                        yield Root(label, value, True, Variable(name, call, in_step=in_step or is_trainers(call)))


def _is_steps(trail: Trail) -> bool:
    """Whether a tensor with a graph is the running step's, and not one that a list or an attribute keeps."""
    tag: Variable = trail.root.tag
    return tag.in_step or (tree.EVERY not in trail.path and not trail.attribute and not trail.library)


def _named(space: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    named = [(name, value) for name, value in list(space.items()) if type(name) is str and not name.startswith("__")]
    # In IPython, `Out` is a better name than `_oh`.
    return sorted(named, key=lambda item: item[0].startswith("_"))


def _names_in_functions(values: list[Any]) -> set[str]:
    """The globals and attributes that the user's functions and classes among these values mention."""
    classes = (each for each in values if is_a(each, type) and tree.is_users(each))
    members = [member for cls in classes for member in of_class(cls, "__dict__").values()]
    functions = (each for each in (*values, *members) if type(each) is types.FunctionType)
    functions = (vars(each).get("__wrapped__", each) for each in functions)
    codes = [each.__code__ for each in functions if type(each) is types.FunctionType and tree.is_users(each)]
    for code in codes:
        codes += [each for each in code.co_consts if type(each) is types.CodeType]
    return {name for code in codes for name in code.co_names}


def _outermost_modules(roots: list[Root]) -> list[Root]:
    """A variable for one layer must not name it before the model's variable does."""
    modules = [root for root in roots if is_a(root.value, torch.nn.Module)]
    inner: set[int] = set()
    pending = [root.value for root in modules]
    for module in pending:
        children = [each for each in vars(module).get("_modules", {}).values() if each is not None]
        pending += [each for each in children if id(each) not in inner]
        inner.update(map(id, children))
    return [root for root in modules if id(root.value) not in inner]
