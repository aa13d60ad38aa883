"""Goes through the variables of a stopped step in the order that gives the best names, and ends with the idle ones.

A storage goes to the first variable that reaches it, so what is left for the idle ones is what dropping them frees.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from leakcb.code.bytecode.routine import is_top_level
from leakcb.code.liveness import Need
from leakcb.heap import graphs, tensors, tree
from leakcb.heap.inventory import ACTIVATIONS, TEMPORARIES, Inventory, ModuleEntry, Root, Trail
from leakcb.heap.objects import Kind, is_a
from leakcb.oom import result_use
from leakcb.oom.activations import Attributor, Head
from leakcb.oom.calls import Calls, is_trainers, is_users, module_of, variable
from leakcb.oom.sums import size_of
from leakcb.support import frames, user_code
from leakcb.support.frames import Call

EARLIER_ERROR = "an earlier error's traceback"
# Nobody would delete a variable of these kinds to free memory, so the code is not read for its uses.
_NOT_WORTH_DELETING = (Kind.ATOM, Kind.BUFFER, Kind.STOP, Kind.CLASS, Kind.FUNCTION)
# At most this many idle variables are searched, each for this long, for the memory that another holds.
_MOST_COMPARED = 24
_SECONDS_TO_COMPARE = 0.02
# One counts as sharing that memory from this part of it.
_SHARED_PART = 0.1
# These start a program, and their variables are none of its step's.
_RUNNERS = ("runpy", "IPython.", "_pytest.", "pluggy.")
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
        self.calls = calls
        self._in_depth = in_depth
        self.inventory = inventory = Inventory(seconds, [error, error.__traceback__] if error else ())
        own = list(self._users_roots())
        inventory.aliases = {id(root.value): root.name for root in reversed(own) if root.name != "self"}
        self._trainer = seeds.get("trainer", calls.trainer)
        if not seeds and calls.trainer is not None:
            seeds = {"model": inventory.reader.variables(calls.trainer).get("model"), "trainer": calls.trainer}
        given = [Root(name, value, tag=Variable(name)) for name, value in seeds.items()]
        self._add_in_use([root for root in given + own if not root.tag.idle])

        forwards = (inventory.modules.get(id(variable(call, "self"))) for call in reversed(calls.forwards))
        self.running: ModuleEntry | None = next(filter(None, forwards), None)
        """The innermost module that was being called."""
        attributor = Attributor(inventory, self.running, after_error=error is not None)
        self.graphs = attributor.graphs
        heads = self._heads()
        if step := [head for head in heads if _is_steps(head[1])]:
            attributor.add_step(step[::-1], self._cut_off(step))
        attributor.add_kept([head for head in heads if not _is_steps(head[1])])

        self._idle = [root for root in own if root.tag.idle] + list(self._roots_of_earlier_error(error))
        optimizers_in_use = len(inventory.optimizers)
        self._add_modules_first(self._idle)
        inventory.add([])
        del inventory.optimizers[optimizers_in_use:]  # One that an earlier stage has left needs no more state.
        attributor.add_kept(self._heads()[len(heads) :])
        self._name_the_unnamed()

    def setting(self, name: str) -> Any:
        """An option of the Trainer, read without running its code."""
        variables = self.inventory.reader.variables
        own = variables(self._trainer)
        return own.get(name, variables(own.get("args")).get(name))

    def sharing(self, root: Root) -> list[Root]:
        """The other idle variables that keep the memory of this one alive."""
        own = [held for held in self.inventory.held.values() if held.trail.root is root]
        found = []
        for other in self._idle[:_MOST_COMPARED]:
            if other is not root:
                keys = self._reached_from(other)
                if size_of(held for held in own if held.key in keys) > _SHARED_PART * size_of(own):
                    found.append(other)
        return found

    def _reached_from(self, root: Root) -> set[int]:
        """The keys of the storages that one variable keeps, with the weights that its graph leads to."""
        reached = Inventory(_SECONDS_TO_COMPARE)
        reached.add([root])
        keys = set(reached.held)
        for head, _ in reached.tensors[:1]:
            if tensors.has_graph(head):
                keys.update(held.key for leaf in graphs.leaves_of(head) for held in self.inventory.of(leaf))
        return keys

    def _add_in_use(self, roots: list[Root]) -> None:
        """`self` and the Trainer lead to everything by poor names, so they come after the other variables."""
        last = ("self", "trainer")
        self._add_modules_first([root for root in roots if root.name not in last])
        for name in last:
            self.inventory.add([root for root in roots if root.name == name], libraries=False)
        self.inventory.add([])  # This goes through the libraries' objects, which were put off until now.
        for root in self._libraries_roots():  # An outer call has the better name for what it passed inwards.
            self.inventory.add([root])

    def _add_modules_first(self, roots: list[Root]) -> None:
        for root in _outermost_modules(roots):
            self.inventory.add([root], libraries=False)
        self.inventory.add(roots, libraries=False)

    def _heads(self) -> list[Head]:
        return [each for each in self.inventory.tensors if self._in_depth and tensors.has_graph(each[0])]

    def _cut_off(self, heads: list[Head]) -> dict[int, str]:
        """By id, the heads that no backward will reach, with their variables, or "" inside the running module."""
        calls = self.calls
        inside = {id(call) for call in calls.all[calls.forward_start :]}
        found = {}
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
            if held.kind != tree.TENSORS or held.holder != TEMPORARIES:
                continue
            held.kind = TEMPORARIES
            if self.running and held.has_graph:
                held.kind = ACTIVATIONS
                held.module = self.running
                held.holder = self.running.layer.path

    def _users_roots(self) -> Iterator[Root]:
        """The variables of the running calls, then the globals of the other modules, then those of other threads."""
        seen_globals = set()
        for index, call in enumerate(self.calls.all):
            if not is_users(call):
                continue
            if id(call.namespace) not in seen_globals:
                seen_globals.add(id(call.namespace))
                yield from self._globals(call)
            whole = self._in_depth and index >= self.calls.step_start
            for name, value in call.variables:
                shared = name in call.code.co_freevars or name == "self"
                yield self._root(name, value, call, whole=whole, shared=shared)
        for module in user_code.loaded_modules()[1]:
            namespace = user_code.namespace(sys.modules.get(module))
            if id(namespace) not in seen_globals:
                prefix = "" if module == "__main__" else f"{module.rpartition('.')[2]}."
                yield from (Root(prefix + name, value, tag=Variable(name)) for name, value in _named(namespace))
        for thread in frames.other_threads_calls():
            yield from (Root(name, value, tag=Variable(name)) for call in thread for name, value in call.variables)

    def _globals(self, call: Call) -> Iterator[Root]:
        """Only a script's or a cell's own code shows when a global is needed; any function may read it at any time."""
        is_own = self._in_depth and is_top_level(call.code)
        for name, value in _named(call.namespace):
            shared = not is_own or self.calls.program.is_global_of_a_function(name, call)
            yield self._root(name, value, call, whole=False, shared=shared)

    def _root(self, name: str, value: object, call: Call, *, whole: bool, shared: bool) -> Root:
        """`whole` is whether the call lies wholly in the step, and `shared` whether other code can read the name."""
        if not self._in_depth or shared or self.inventory.reader.layout(value).kind in _NOT_WORTH_DELETING:
            return Root(name, value, tag=Variable(name, call, in_step=whole and name != "self"))
        stopped = self.calls.stopped(call)
        innermost = not whole and self.calls.all[self.calls.step_start - 1] is call
        # A variable that an inner function's own loop has left from its last round is not this step's.
        in_step = whole or (innermost and stopped.is_from_this_round(name))
        return Root(name, value, tag=Variable(name, call, stopped.need(name), in_step))

    def _roots_of_earlier_error(self, error: BaseException | None) -> Iterator[Root]:
        """An error that was raised in an `except` block keeps the calls of the one that was being handled."""
        tag = Variable(EARLIER_ERROR, need=Need.NEVER)
        earlier = error and error.__context__
        for call in frames.traceback_calls(earlier)[1:] if earlier else ():
            yield from (Root(EARLIER_ERROR, value, library=True, tag=tag) for _, value in call.variables)

    def _libraries_roots(self) -> Iterator[Root]:
        for index, call in enumerate(self.calls.all):
            if is_users(call) or module_of(call).startswith(_RUNNERS):
                continue
            in_trainer = is_trainers(call)
            in_step = in_trainer or index >= self.calls.step_start
            for name, value in call.variables:
                if in_trainer and name == "self":
                    yield Root("the Trainer", value, tag=Variable(name))
                else:
                    label = f"the Trainer's {name}" if in_trainer else TEMPORARIES
                    yield Root(label, value, library=True, tag=Variable(name, call, in_step=in_step))


def _is_steps(trail: Trail) -> bool:
    """Whether a tensor with a graph is the running step's, and not one that a list or an attribute keeps."""
    tag: Variable = trail.root.tag
    return tag.in_step or (tree.EVERY not in trail.path and not trail.attribute and not trail.library)


def _named(space: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    named = [(name, value) for name, value in list(space.items()) if type(name) is str and not name.startswith("__")]
    # In IPython, `Out` is a better name than `_oh`.
    return sorted(named, key=lambda item: item[0].startswith("_"))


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
