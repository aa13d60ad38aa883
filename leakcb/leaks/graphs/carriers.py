"""Finds the variables that carry a graph from step to step, as `total` does after `total += loss`.

A variable is a carrier if its present graph leads back to a value that it had at an earlier inspection. A loss that
merely reaches old steps does not, and neither does one whose old values something else keeps.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field

import torch

from leakcb.code import code_reading
from leakcb.code.holder_usage import HolderUsage
from leakcb.heap import graphs, tree
from leakcb.heap.objects import is_a
from leakcb.heap.tree import Node, Path
from leakcb.leaks.inspection import Inspection
from leakcb.model.position import Position
from leakcb.support import torch_private, user_code
from leakcb.support.graph_marks import Stack

_MOST_VARIABLES = 64
# Of the variables that are the same attribute of one class, and of the tensors in one container, so many are tried.
_MOST_ALIKE = 4
# A sum or an average reaches its earlier value within the first number of nodes, and an unrolled RNN in the second.
_FEW_NODES, _MANY_NODES = 24, 400
# What a walk touches in a leaked graph is lost for good, so deep walks leave this many nodes to the short ones.
_KEPT_FOR_SHORT_WALKS = 300
# A graph that backward has just freed may be at its window's end, so it must be seen to go on once more.
_PROOFS = 2
_MOST_DEEP_TRIES = 2


@dataclass
class CarrierState:
    """What the experiment has shown of one path."""

    heads: list[graphs.Head] = field(default_factory=list)
    """Its values at the inspection `marked_at`."""
    marked_at: Position = field(default_factory=lambda: Position(0))
    newest: int = 0
    """The number of the newest node that any variable had then."""
    oldest: tuple[Position, graphs.Head] | None = None
    """The earliest value that has outlived its replacement. It is alive for as long as the chain is."""
    proofs: int = 0
    is_direct: bool = False
    """Whether a later step used the value itself, and not only something that was computed from it."""
    spent: bool = False
    """Backward has freed a part of the chain, so no later backward can go through it."""
    deep_tries: int = 0
    rests_until: int = 0
    has_restarted: bool = False
    has_changed: bool = False
    """Whether the latest look at it found a new value."""
    stack: Stack = ()
    """Where one of its values was made."""
    usage: HolderUsage | None = None

    @property
    def is_shown(self) -> bool:
        return self.proofs >= _PROOFS

    @property
    def is_too_deep(self) -> bool:
        """Its old values stay alive, and one step's graph is too deep to follow back to them."""
        return self.deep_tries >= _MOST_DEEP_TRIES

    @property
    def is_open(self) -> bool:
        return self.oldest is not None and not self.is_shown and not self.is_too_deep

    def begin_again(self) -> None:
        self.has_restarted |= self.proofs > 0
        self.oldest = None
        self.proofs = self.deep_tries = 0


@dataclass(frozen=True)
class Candidate:
    """A variable at one inspection. It refers to the user's objects, so nothing may keep it."""

    inspection: Inspection
    path: Path
    tensors: tuple[torch.Tensor, ...]
    state: CarrierState

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return self.inspection.walk.top.along(self.path)

    @property
    def is_element(self) -> bool:
        """Whether it is in a list or a tuple, which the code then carries as a whole."""
        return len(self.path) > 1 and (self.path[-1] == tree.EVERY or is_a(self.nodes[-2].example, tuple))

    @property
    def usage(self) -> HolderUsage:
        if self.state.usage is None:
            path = self.path[:-1] if self.is_element else self.path
            self.state.usage = code_reading.usage_of(self.inspection.program, path, self.nodes[: len(path)])
        return self.state.usage

    @property
    def is_carried_in_code(self) -> bool:
        """For a library's variable, the `sites` are only the user's calls of that library."""
        return bool(self.usage.carried_at or self.usage.joins or (self.usage.sites and self.is_users))

    @property
    def is_users(self) -> bool:
        """Whether the user has named it, or computes it, as an attribute of a library's object."""
        is_users_line = any(user_code.is_user_file(file) for file, _ in self.state.stack[:1])
        return is_users_line or code_reading.owned_by_user(self.path, self.nodes)

    @property
    def is_going_on(self) -> bool:
        """A chain that gains a link once a trial is the same at most inspections."""
        state = self.state
        age = state.marked_at.step - state.oldest[0].step if state.oldest else 0
        return self.inspection.at.step - state.marked_at.step <= age / 2 or state.has_changed

    @property
    def place(self) -> tuple[object, ...]:
        """The same for the same attribute of all instances of a class."""
        return _place(self.path, self.nodes)


class Carriers:
    """Touches graphs only when it is asked to, since the process may touch only so many nodes."""

    def __init__(self) -> None:
        self._variables: dict[Path, CarrierState] = {}
        self.is_open = False
        """Whether some variable's old value has survived, and another look will tell whether it is a carrier."""
        self.changed: set[str] = set()
        """The keys of the variables that have got a new graph since the look before."""

    def update(self, inspection: Inspection, lists: set[Path]) -> list[Candidate]:
        """Return the carriers. `lists` are the growing holders of graphs, which have a detector of their own."""
        present = _variables_with_graphs(inspection, outside=lists)
        for path in self._variables.keys() - present.keys():
            if self._variables[path].proofs:
                self._variables[path].begin_again()
            else:
                del self._variables[path]
        candidates = []
        for path, tensors in present.items():
            state = self._variables.setdefault(path, CarrierState())
            if state.oldest and state.oldest[1].alive() is None:
                state.begin_again()
            if inspection.at.step >= state.rests_until:
                candidates.append(Candidate(inspection, path, tensors, state))
        self._try(inspection, candidates, beside_lists=bool(lists))
        self.is_open = any(each.state.is_open and each.state.has_changed for each in candidates)
        self.changed = {repr(each.path) for each in candidates if each.state.has_changed}
        return _choose(candidates, least_proofs=1 if inspection.urgent else _PROOFS)

    def _try(self, inspection: Inspection, candidates: list[Candidate], *, beside_lists: bool) -> None:
        # Each look at a chain touches a node for good, so one variable of a place goes on for all.
        shown = {each.place: each for each in reversed(candidates) if each.state.is_shown}
        followed = [each for each in candidates if not each.state.is_shown] + list(shown.values())
        heads = [list(filter(None, map(graphs.mark, each.tensors))) for each in followed]
        for candidate, new in zip(followed, heads, strict=True):
            _note_survivor(candidate.state, new)
        due = [each for each in followed if each.state.is_open and each.state.has_changed]
        undecided = [each for each in due if not _trace(each, _FEW_NODES)]
        # The first survivor may be many steps back. The next look comes after one step, and is worth more nodes.
        undecided = [
            each for each in undecided if each.state.oldest and each.state.oldest[0] is not each.state.marked_at
        ]
        for each in sorted(undecided, key=lambda each: not each.is_carried_in_code):
            is_explained = beside_lists or any(other.state.proofs for other in candidates)
            if is_explained and not (each.is_carried_in_code or each.state.proofs):
                _acquit(each)
            elif not _trace(each, min(_MANY_NODES, graphs.room() - _KEPT_FOR_SHORT_WALKS)):
                each.state.deep_tries += 1
        newest = max((head.number for new in heads for head in new), default=0)
        for candidate, new in zip(followed, heads, strict=True):
            if candidate.state.has_changed and new:
                candidate.state.heads = new
                candidate.state.marked_at = inspection.at
                candidate.state.newest = newest


def _note_survivor(state: CarrierState, new: list[graphs.Head]) -> None:
    """Once no more nodes may be touched there is nothing `new`, and a chain is taken to go on while it is alive."""
    state.has_changed = new != state.heads
    state.stack = state.stack or next((head.stack for head in new if head.stack), ())
    replaced = [head for head in state.heads if head not in new and head.alive() is not None]
    if state.has_changed and not replaced:
        state.begin_again()
    elif replaced and new and state.oldest is None:
        state.oldest = (state.marked_at, replaced[0])


def _trace(candidate: Candidate, most_nodes: int) -> bool:
    """Follow its graph back to the values that it last had. Return whether that has settled anything."""
    state = candidate.state
    earlier = [head for head in state.heads if head.alive() is not None]
    is_complete = True
    for tensor in candidate.tensors:
        way = graphs.way_back(tensor, earlier, state.newest, max(_FEW_NODES, most_nodes // len(candidate.tensors)))
        is_complete &= way.is_complete
        if way.is_found:
            state.spent = state.spent if state.proofs else way.is_spent
            state.is_direct = way.is_direct
            state.proofs += 1
            return True
    if is_complete:
        _acquit(candidate)
    return is_complete


def _acquit(candidate: Candidate) -> None:
    """It is tried again later, since another phase of the run may use it differently."""
    state = candidate.state
    state.rests_until = 0 if state.proofs else candidate.inspection.at.step * 3 // 2
    state.begin_again()
    state.heads = []
    state.has_changed = False


def _choose(candidates: list[Candidate], least_proofs: int) -> list[Candidate]:
    """Values that a step computes on its way from one carrier to the next lead back too, and cutting them is no use."""
    shown = [each for each in candidates if each.state.proofs >= least_proofs]
    carriers = [each for each in shown if each.state.is_direct]
    if not carriers:
        carriers = sorted(shown, key=lambda each: each.state.heads[0].number)[-1:]
    if not carriers:
        carriers = [each for each in candidates if each.state.is_too_deep and each.is_carried_in_code][:1]
    names: dict[int, list[Candidate]] = {}
    for each in carriers:
        names.setdefault(id(each.tensors[0]), []).append(each)
    return [max(same, key=_is_the_store) if len(same) > 1 else same[0] for same in names.values()]


def _is_the_store(candidate: Candidate) -> tuple[bool, bool]:
    """Ranks the names of one tensor. A meter keeps its average in an attribute, and also returns it."""
    is_rebound = bool(candidate.usage.carried_at) and not torch_private.write_count(candidate.tensors[0])
    return is_rebound, len(candidate.path) > 1


def _variables_with_graphs(inspection: Inspection, *, outside: set[Path]) -> dict[Path, tuple[torch.Tensor, ...]]:
    top = inspection.walk.top
    everything = list(top.descendants())
    found = {path: node.graphs[:_MOST_ALIKE] for path, node in everything if node.graphs}
    # The walk counts a tensor under the first of its names.
    aliases = {(id(owner), label): node for _, node in everything if node.graphs for label, owner in node.aliases}
    renamed = set()
    for path, node in everything if aliases else ():
        for label, child in node.children.items():
            if not child.count and (counted := aliases.get((id(node.example), label))):
                found[(*path, label)] = counted.graphs[:1]
                renamed.add((*path, label))
    alike: Counter[object] = Counter()
    ranks = {}
    for path in found:
        if not any(path[:cut] in outside for cut in range(1, len(path))):
            place = _place(path, top.along(path))
            alike[place] += 1
            ranks[path] = alike[place]
    chosen = [path for path in sorted(ranks, key=ranks.__getitem__) if ranks[path] <= _MOST_ALIKE or path in renamed]
    return {path: found[path] for path in chosen[:_MOST_VARIABLES]}


def _place(path: Path, nodes: list[Node]) -> tuple[object, ...]:
    """The class that has the path's last attribute, or else the variable's function; and the labels from there on."""
    for depth in range(len(path) - 1, 0, -1):
        if path[depth].startswith("."):
            return tree.class_name(nodes[depth - 1].example), *path[depth:]
    return path[0].scope, *path
