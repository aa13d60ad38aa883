"""Searches of the whole heap, for memory that no walk from the user's names can reach. All are read-only."""

from __future__ import annotations

import gc
import itertools
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from leakcb.heap import objects, tensors, tree
from leakcb.heap.objects import Reader, is_a
from leakcb.heap.roots import Name, Roots, scope_of
from leakcb.heap.tensors import has_graph
from leakcb.heap.traversal import Traversal
from leakcb.heap.walk import Walk
from leakcb.support import frames, torch_private, user_code

# These limits keep each search to a fraction of a second on a heap of any size.
MAX_OBJECTS = 700_000
_MAX_SUSPECTS = 120_000
# Listing a generation takes up to 17 bytes for each of its objects, however few of them are used.
_MAX_LISTED = 4_000_000
_MAX_REFERENCES = 3_000_000
_MAX_TENSORS = 20_000
_MAX_ITERATORS, _MAX_LOADERS = 200, 32
_BATCH, _MAX_BATCHES, _HUGE_LENGTH = 2048, 20_000, 50_000
# A cycle is named from the newest garbage: so many objects are classified, and so many followed for so many steps.
_MAX_CLASSIFIED, _MAX_FOLLOWED, _MAX_CYCLE_LENGTH = 5000, 200, 200
# Garbage is sized from a sample of its strings and buffers, and a typical size for each other object.
_LEAF_SAMPLES, _OBJECT_BYTES = 2000, 100


def newest_objects() -> list[Any]:
    """The objects that the collector tracks, or the newest of them: a leak keeps adding to those."""
    if gc.get_count()[0] > _MAX_LISTED:  # Collection is off, so even the youngest generation is huge.
        return []
    young = gc.get_objects(1)[-MAX_OBJECTS:] + gc.get_objects(0)[-MAX_OBJECTS:]
    if len(young) >= MAX_OBJECTS or sys.getallocatedblocks() > _MAX_LISTED:
        return young
    old = gc.get_objects(2)
    del old[: max(0, len(old) + len(young) - MAX_OBJECTS)]
    return old + young


def instances(among: list[Any], *classes: type) -> list[Any]:
    family = list(classes)
    for cls in family:
        family += type.__subclasses__(cls)
    wanted = set(map(id, family))
    return list(itertools.compress(among, map(wanted.__contains__, map(id, map(type, among)))))


def iterators(among: list[Any]) -> list[Any]:
    """What only a `for` statement may hold: the user's generators, `cycle(...)`, `tee(...)`, a DataLoader's pass."""
    classes = (types.GeneratorType, itertools.cycle, objects.TEE)
    among = instances(among, *classes, *filter(None, [torch_private.loader_iterator_class()]))
    return [each for each in instances(among, *classes)[:_MAX_ITERATORS] if _is_users(each)] + _loader_passes(among)


def _is_users(iterator: Any) -> bool:
    return type(iterator) is not types.GeneratorType or user_code.is_user_file(iterator.gi_code.co_filename)


def iterator_roots(iterator: Any) -> list[tuple[Name, Any]]:
    if type(iterator) is types.GeneratorType:
        return [(Name(name, scope_of(iterator.gi_code)), value) for name, value in objects.generator_locals(iterator)]
    if is_a(iterator, (itertools.cycle, objects.TEE)):
        return [(Name("itertools.tee" if type(iterator) is objects.TEE else "itertools.cycle", library=True), iterator)]
    return [(Name("dataset", library=True), Reader().variables(iterator).get("_dataset"))]


def nameless_iterators(among: list[Any]) -> list[tuple[Name, Any]]:
    return [root for each in iterators(among) for root in iterator_roots(each)]


def _loader_passes(among: list[Any]) -> list[Any]:
    base = torch_private.loader_iterator_class()
    return instances(among, base)[:_MAX_LOADERS] if base else []


def loader_iterators(among: list[Any]) -> list[dict[str, Any]]:
    """The attributes of each DataLoader pass that is under way."""
    return [Reader().variables(each) for each in _loader_passes(among)]


@dataclass(frozen=True)
class Orphans:
    """Objects that nothing of the user's can reach, and why they are alive."""

    kind: str
    """`cycle`, `ctx`, `hook` or `grad`."""
    count: int
    size: dict[str, float]
    owner: str = ""
    attribute: str = ""


def find_orphans(reached: Any) -> list[Orphans]:
    """`reached` says whether the last walk saw an object. The largest group comes first."""
    among = newest_objects()[-_MAX_SUSPECTS:]
    garbage = garbage_among(among) if among else []
    reader = Reader()
    loose = [each for each in instances(among, torch.Tensor)[-_MAX_TENSORS:] if not reached(each)]
    contexts = [ctx for ctx in instances(among, torch.autograd.function.BackwardCFunction) if reader.variables(ctx)]
    del among
    found = []
    held = [(ctx, name, value) for ctx in contexts[-_MAX_TENSORS:] for name, value in reader.variables(ctx).items()]
    outputs = [(ctx, name, value) for ctx, name, value in held if is_a(value, torch.Tensor) and has_graph(value)]
    if outputs:
        (owner, name), count = Counter((tree.class_name(ctx), name) for ctx, name, _ in outputs).most_common(1)[0]
        size = _size(value for _, _, value in outputs)
        found.append(Orphans("ctx", count, size, owner.removesuffix("Backward"), name))
    elif held:
        found += _through_objects(held)
    edges = [(tensor, dict(tensors.hidden_edges(tensor))) for tensor in loose]
    hooked = [tensor for tensor, edge in edges if "._backward_hooks" in edge]
    looped = [tensor for tensor, edge in edges if edge.get(".grad") is not None and has_graph(edge[".grad"])]
    found += [Orphans(kind, len(group), _size(group)) for kind, group in (("hook", hooked), ("grad", looped)) if group]
    if garbage:
        found.append(_name_cycle(garbage))
    return found


def _through_objects(held: list[tuple[Any, str, Any]]) -> Iterator[Orphans]:
    """An attribute of the contexts that leads back to an output, as a bound method does whose object stores it."""
    groups: dict[tuple[str, str], list[Any]] = {}
    for ctx, name, value in held:
        groups.setdefault((tree.class_name(ctx), name), []).append(value)
    for (owner, name), values in groups.items():
        total = Walk(Roots(first=[(Name("held"), values)])).top.total
        if total.get(tree.GRAPHS, 0) >= max(2, len(values) / 2):
            sizes = dict(tree.bytes_by_memory(total))
            yield Orphans("ctx", len(values), sizes, owner.removesuffix("Backward"), name)


def _size(group: Iterable[torch.Tensor]) -> dict[str, float]:
    sizes: dict[str, float] = {}
    for block in {block.key: block for tensor in group for block in tensors.blocks(tensor)}.values():
        sizes[block.device] = sizes.get(block.device, 0) + block.size
    return sizes


def garbage_among(among: list[Any]) -> list[Any]:
    """Trial deletion, as the collector does it, but with no finaliser run and no generation changed.

    A reference from outside `among` counts as one from a root, so what comes out is garbage for certain.
    """
    ids = np.fromiter(map(id, among), np.int64, len(among))
    # The list and the call to `getrefcount` each hold one reference, which must not count.
    outside = np.fromiter(map(sys.getrefcount, among), np.int64, len(among)) - 2
    order = np.argsort(ids)
    ids = ids[order]
    listed = 0

    def referents(batch: list[Any]) -> Any:
        nonlocal listed
        found = gc.get_referents(*batch)
        listed += len(found)
        addresses = np.fromiter(map(id, found), np.int64, len(found))
        at = np.minimum(np.searchsorted(ids, addresses), len(ids) - 1)
        return order[at[ids[at] == addresses]]

    # Huge containers are left out both times, so their elements count as held from outside.
    containers = instances(among, list, dict, tuple, set, deque)
    reader = Reader()
    huge = {id(each) for each in containers if objects.length(each, reader.shape(each)) > _HUGE_LENGTH}
    del containers, reader
    for start in range(0, len(among), _BATCH):
        np.subtract.at(outside, referents([each for each in among[start : start + _BATCH] if id(each) not in huge]), 1)
        if listed > _MAX_REFERENCES:
            return []
    alive = outside > 0
    frontier = np.flatnonzero(alive)
    for _ in range(_MAX_BATCHES):
        if not len(frontier):
            return [among[index] for index in np.flatnonzero(~alive)]
        batch, frontier = frontier[:_BATCH].tolist(), frontier[_BATCH:]
        new = np.unique(referents([among[index] for index in batch if id(among[index]) not in huge]))
        new = new[~alive[new]]
        alive[new] = True
        frontier = np.concatenate([frontier, new])
    return []


def _keeping_tensors(shapes: list[tuple[Any, objects.ClassLayout]]) -> list[tuple[Any, objects.ClassLayout]]:
    """Those that lead to a tensor, or all if there is none. Libraries leave small cycles that must not be blamed."""
    referrers: dict[int, list[int]] = {}
    for each, _ in shapes:
        for referent in gc.get_referents(each):
            referrers.setdefault(id(referent), []).append(id(each))
    queue = [id(each) for each, _ in shapes if is_a(each, torch.Tensor)]
    found = set(queue)
    for address in queue:
        new = set(referrers.get(address, ())) - found
        found |= new
        queue += new
    return [pair for pair in shapes if id(pair[0]) in found] or shapes


def _name_cycle(garbage: list[Any]) -> Orphans:
    """Size the garbage, and name the commonest attribute that leads from one of its objects back to the same."""
    traversal, inside = Traversal(), set(map(id, garbage))
    reader = traversal.reader

    def is_garbage(obj: object) -> bool:
        return id(obj) in inside

    shapes = [(each, reader.shape(each)) for each in garbage[-_MAX_CLASSIFIED:]]
    users = [(each, shape) for each, shape in shapes if shape.user or type(each) is types.FunctionType]
    users = [(each, shape) for each, shape in users if tree.is_users(each)]
    links: Counter[tuple[str, str]] = Counter()
    for each, shape in (users or _keeping_tensors(shapes))[-_MAX_FOLLOWED:]:
        for label, value in traversal.attributes(each, shape):
            if label and is_garbage(value) and traversal.leads_to([value], each, _MAX_CYCLE_LENGTH, is_garbage):
                owner = each.__name__ if type(each) is types.FunctionType else tree.class_name(each)
                # The way back is the link to cut: a child's `parent`, not the parent's `children`.
                # A closure has no name of its own to give, so the attribute that keeps it is named instead.
                is_closure = type(each) is types.FunctionType
                links[owner, label] += 1 if is_closure else 2 if reader.shape(value).container else 4
    codes = [code for each, _ in shapes if (code := frames.code_of(each))]
    names = Counter(code.co_name for code in codes if user_code.is_user_file(code.co_filename))
    (owner, label), _ = links.most_common(1)[0] if links else (("", ""), 0)
    if names and not users:
        owner, label = f"{names.most_common(1)[0][0]}()", ".__traceback__"
    sizes = _size(instances(garbage, torch.Tensor)[-_MAX_TENSORS:])
    leaves = [each for each in gc.get_referents(*garbage) if not gc.is_tracked(each)]
    loose = Walk(Roots(first=[(Name("garbage"), leaves)]), samples=_LEAF_SAMPLES).top.total
    sizes["host"] = sizes.get("host", 0) + tree.all_bytes(loose) + _OBJECT_BYTES * len(garbage)
    count = sum(tree.class_name(each) == owner for each, _ in shapes) or len(garbage)
    return Orphans("cycle", count, sizes, owner, label.rpartition(".")[2])
