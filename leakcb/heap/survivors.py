"""Says what keeps alive an object whose life should have ended, such as the model of an earlier run."""

from __future__ import annotations

import enum
import functools
import gc
import itertools
import time
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from leakcb.heap import graphs, objects, search, tensors, tree
from leakcb.heap.objects import Kind, is_a
from leakcb.heap.roots import Name
from leakcb.heap.traversal import Traversal, indexed_elements, is_boundary
from leakcb.heap.tree import Node, Path

# These keep a search to a fraction of a second on a heap of any size.
_MAX_OBJECTS, _SECONDS, _MAX_ELEMENTS = 80_000, 0.5, 512
_MAX_NEARBY, _MAX_NEWEST = 20_000, 120_000
_MAX_CYCLE_OWNERS, _MAX_CYCLE_LENGTH, _MAX_LAYERS = 50, 300, 1000
# This leaves most of `graphs.MAX_TOUCHED` to the inspections within a run.
_MAX_GRAPH_NODES = 400
# Each layer of referrers takes one pass over the heap, which is slower the more objects it looks for.
_REFERRER_LAYERS, _MAX_REFERRERS = 4, 16
# A path that passes this many library objects in a row is taken to have left the user's data.
_MAX_LIBRARY_HOPS = 6
# A cache this small is there to keep a model or two at hand.
_SMALL_CACHE = 4
_ERRORS = (BaseException, types.TracebackType, types.FrameType)
_STATE = (torch.nn.Module, torch.optim.Optimizer, list)
_PLAIN_LINKS = (dict, list, tuple, set, types.CellType, types.MethodType, functools.partial, torch.nn.Module)


class IncidentalReference(enum.Enum):
    """A kind of reference that keeps an object as a side effect."""

    TRACEBACK = enum.auto()
    HOOK = enum.auto()
    CACHE = enum.auto()
    REGISTRY = enum.auto()
    HISTORY = enum.auto()


@dataclass(frozen=True)
class Trail:
    """A path to an object. It refers to the objects on it, so it must not outlive the pause in which it was found."""

    path: Path
    nodes: list[Node]
    link: IncidentalReference | None
    """None if the path has only references that someone wrote on purpose. Otherwise the path ends at this link."""


# An object, its label, the step before it, the library objects passed in a row, and the first unmeant link so far.
_Step = tuple[Any, Any, Any, int, "IncidentalReference | None"]


class Survivors(Traversal):
    """Use under `paused()`. Follows every reference that was meant before any that was not. `goals` are ids."""

    def __init__(self, goals: Collection[int]) -> None:
        super().__init__(_MAX_OBJECTS, _SECONDS)
        self._goals = goals
        self.trails: dict[int, Trail] = {}
        self._unmeant: deque[_Step] = deque()

    def follow_meant(self, roots: list[tuple[Name, Any]], links: Callable[[Name], IncidentalReference | None]) -> None:
        """`links` says which of the roots keep their object only as a side effect."""
        steps = [(value, name, None, 0, links(name)) for name, value in roots]
        self._unmeant += [step for step in steps if step[4]]
        self._drain(deque(step for step in steps if not step[4]))

    def follow_unmeant(self, registries: list[tuple[Name, Any]]) -> None:
        self._unmeant += [(value, name, None, 0, IncidentalReference.REGISTRY) for name, value in registries]
        self._drain(self._unmeant)

    def search_libraries(self, registries: list[tuple[Name, Any]], lost: list[Any]) -> None:
        """The libraries hold more than a search can cover, so it begins with the registries that are near `lost`."""
        above = _referrers(lost)
        near = [each for each in registries if not above.isdisjoint(map(id, gc.get_referents(each[1])))]
        self.deadline = time.thread_time() + _SECONDS  # Listing them may have taken all of the time.
        for roots in (near, registries):
            self._drain(deque((value, name, None, 0, IncidentalReference.REGISTRY) for name, value in roots))

    def _drain(self, queue: deque[_Step]) -> None:
        while queue and len(self.trails) < len(self._goals):
            if not self.within_limits():
                self.cut_short = True
                return
            obj, _, _, hops, link = step = queue.popleft()
            shape = self.reader.shape(obj)
            if shape.kind in (Kind.ATOM, Kind.BUFFER) or self.reached(obj) or is_boundary(obj, shape):
                continue
            if not link and is_a(obj, _ERRORS):
                self._unmeant.append((*step[:4], IncidentalReference.TRACEBACK))
                continue
            self.visited[id(obj)] = (obj, None)
            self.effort -= 1
            if id(obj) in self._goals:
                self.trails[id(obj)] = _trail(step)
            if shape.kind is Kind.INSTANCE:
                hops = 0 if shape.user or shape.module else hops + (not shape.native)
            if hops > _MAX_LIBRARY_HOPS:
                continue
            if not link and shape.cls is objects.LRU_CACHE:
                self._unmeant += [
                    (each, "", (*step[:4], IncidentalReference.CACHE), 0, IncidentalReference.CACHE)
                    for each in gc.get_referents(obj)
                ]
                queue += [(each, "", step, 0, None) for each in _reused_results(obj)]
                continue
            for label, value in _edges(self, obj, shape):
                if not link and is_hook_table(label):
                    self._unmeant.append((value, label, step, hops, IncidentalReference.HOOK))
                else:
                    queue.append((value, label, step, hops, link))


def own_bytes(obj: Any, others: Traversal) -> Counter[str]:
    """By memory, the tensors below `obj` that the traversal `others` has not reached."""
    rest, blocks, pending = Traversal(), {}, [obj]
    rest.reader = others.reader
    for each in pending:
        shape = rest.reader.shape(each)
        if rest.reached(each) or others.reached(each) or is_boundary(each, shape) or len(pending) > _MAX_NEARBY:
            continue
        rest.visited[id(each)] = (each, None)
        if shape.kind is Kind.TENSOR:
            blocks.update({block.key: block for block in tensors.blocks(each)})
        if each is obj or shape.kind is not Kind.INSTANCE or shape.user or shape.module or _is_torchs(shape):
            pending += [value for _, value in _edges(rest, each, shape)]
        else:  # A framework's object leads to most of the heap, so only the models and optimizers in it count.
            pending += [value for _, value in _edges(rest, each, shape) if is_a(value, _STATE)]
    sizes: Counter[str] = Counter()
    for block in blocks.values():
        sizes[block.device] += block.size
    return sizes


def bytes_in_graph(tensor: torch.Tensor, others: Traversal) -> Counter[str]:
    """By memory, the parameters with their gradients that the tensor's graph keeps, and `others` has not reached."""
    leaves = [leaf for each in graphs.Follower().follow(tensor, _MAX_GRAPH_NODES)[0] for leaf in each.leaves]
    return own_bytes([each for each in leaves if is_a(each, torch.nn.Parameter)], others)


def is_hook_table(label: str) -> bool:
    """Whether this is one of the private attributes in which torch keeps hooks."""
    return label.startswith(("._", "torch.")) and label.endswith("_hooks")


def garbage_near(starts: list[Any], is_alive: Callable[[object], bool], *, widely: bool = False) -> list[Any]:
    """The uncollected garbage among what `starts` refer to, and with `widely` among the newest objects too.

    It empties `starts`, since any reference of the caller's would make an object count as alive.
    """
    among = _nearby(starts, is_alive)
    starts.clear()
    if widely:
        among.update((id(each), each) for each in search.newest_objects()[-_MAX_NEWEST:] if each is not among)
    listed = list(among.values())
    among.clear()
    return search.garbage_among(listed) if listed else []


def users_cycles(traversal: Traversal, garbage: list[Any], goal: object) -> Iterator[tuple[Any, str]]:
    """Each owner and attribute that closes a cycle which holds `goal` and passes through no framework's object."""
    inside = set(map(id, garbage))

    def is_plain(obj: object) -> bool:
        return id(obj) in inside and (is_a(obj, _PLAIN_LINKS) or traversal.reader.shape(obj).user or _is_function(obj))

    shapes = ((each, traversal.reader.shape(each)) for each in garbage)
    owners = [(each, shape) for each, shape in shapes if shape.kind is Kind.INSTANCE and (shape.user or each is goal)]
    owners.sort(key=lambda pair: pair[0] is not goal)
    for owner, shape in owners[:_MAX_CYCLE_OWNERS]:
        if traversal.leads_to([owner], goal, _MAX_CYCLE_LENGTH, is_plain):
            for label, value in traversal.attributes(owner, shape):
                # A child that leads back to its parent is named by its own attribute, which is the link to cut.
                is_child = shape.module and is_a(value, torch.nn.Module) and value is not owner
                if (
                    label
                    and not is_child
                    and id(value) in inside
                    and traversal.leads_to([value], owner, _MAX_CYCLE_LENGTH, is_plain)
                ):
                    yield owner, label
    # A hook on a layer, however deep and of whatever class, may refer to the model that the layer is in.
    for label, table in itertools.islice(_users_hook_tables(traversal, goal), _MAX_CYCLE_OWNERS):
        if traversal.leads_to([table], goal, _MAX_CYCLE_LENGTH, is_plain):
            yield goal, label


def _users_hook_tables(traversal: Traversal, model: object) -> Iterator[tuple[str, Any]]:
    """Each table in the model's layers that has a hook of the user's, with its path from the model."""
    layers, seen = [("", model)], {id(model)}
    for path, layer in itertools.islice(layers, _MAX_LAYERS):
        for label, value in traversal.attributes(layer, traversal.reader.shape(layer)):
            if is_a(value, torch.nn.Module) and id(value) not in seen:
                seen.add(id(value))
                layers.append((path + label, value))
            elif is_hook_table(label) and is_a(value, dict) and any(map(_is_users_hook, list(dict.values(value)))):
                yield path + label, value


def _is_users_hook(hook: object) -> bool:
    if type(hook) is functools.partial:
        hook = hook.func
    return tree.is_users(hook.__func__ if type(hook) is types.MethodType else hook)


def _is_torchs(shape: objects.ClassLayout) -> bool:
    return str(objects.of_class(shape.cls, "__module__")).startswith("torch.")


def _is_function(obj: object) -> bool:
    return type(obj) is types.FunctionType and tree.is_users(obj)


def _referrers(layer: list[Any]) -> set[int]:
    """The ids of these objects, and of those from which a few references lead to them."""
    found = set(map(id, layer))
    for _ in range(_REFERRER_LAYERS):
        referrers = gc.get_referrers(*layer[:_MAX_REFERRERS]) if layer else []
        layer = [each for each in referrers if id(each) not in found and each is not layer]
        found.update(map(id, layer))
        referrers.clear()
    return found


def _nearby(starts: list[Any], is_alive: Callable[[object], bool]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    pending = deque(starts)
    while pending and len(found) < _MAX_NEARBY:
        each = pending.popleft()
        if id(each) in found or not gc.is_tracked(each) or is_alive(each) or is_a(each, (type, types.ModuleType)):
            continue
        found[id(each)] = each
        pending += gc.get_referents(each)[:_MAX_NEARBY]
    return found


def _edges(traversal: Traversal, obj: Any, shape: objects.ClassLayout) -> list[objects.Edge]:
    edges = traversal.edges(obj, shape)
    if shape.kind is Kind.CONTAINER:
        edges += indexed_elements(obj, shape, _MAX_ELEMENTS)
    return edges


def _reused_results(cache: Any) -> list[Any]:
    """What a cache returns is meant to be kept if it is asked for again. Its arguments never are."""
    info = objects.LRU_CACHE.cache_info(cache)
    if not info.hits and (info.maxsize is None or info.maxsize > _SMALL_CACHE):
        return []
    referents = gc.get_referents(cache)
    tables = [each for each in referents if type(each) is dict]
    skipped = {id(each) for table in tables for each in (table, *list(table))}
    return [each for each in referents if id(each) not in skipped] + [v for each in tables for v in list(each.values())]


def _trail(step: _Step) -> Trail:
    steps = []
    while step is not None:
        steps.append(step)
        step = step[2]
    labels: list[Any] = []
    unmeant = steps[0][4] is not None
    nodes: list[Node] = []
    for obj, label, before, _, link in reversed(steps):
        if label:
            # Each run has an index or key of its own, but the fields of a record on the way are the same for all.
            is_field = unmeant and not link and str(label).startswith("['")
            labels.append(tree.EVERY if isinstance(label, str) and label.startswith("[") and not is_field else label)
            nodes.append(Node(obj, before[0] if before else None))
        if link:
            break
    return Trail(tuple(labels), nodes, link)
