"""Fits the advice to the holder's owner, and writes its names as the user would type them."""

from __future__ import annotations

import re
import threading

import numpy as np
import torch

from leakcb.heap import tree
from leakcb.heap.objects import is_a, of_class
from leakcb.heap.tree import Node, Path
from leakcb.leaks import thresholds
from leakcb.leaks.catalogue import hidden, ownership
from leakcb.leaks.catalogue.entry import GrowthKind
from leakcb.leaks.holders import kinds
from leakcb.leaks.holders.groups import HolderGroup, declared_bound
from leakcb.leaks.holders.locator import stored_value
from leakcb.model.evidence import Advice, Behaviour
from leakcb.model.findings import Location
from leakcb.model.gauges import HOST
from leakcb.model.position import Position, RunLength

_WITH_METHOD = Advice(
    "{name} grows inside {cls}, which keeps what it is given.",
    "Call {owner}.{method}() once you have used what it has gathered, or replace {owner} with a new one.",
)
_WITHOUT_METHOD = Advice(
    "{name} grows inside {cls}, which keeps what it is given.",
    "Replace {owner} with a new one now and then, give it less to keep, or look for a limit among its options.",
)
_IN_GLOBAL = Advice(
    "{name} is a library's own, and keeps what each call adds to it for as long as the process runs.",
    "Make that call once, outside the loop, or undo it after use with the library's own function.",
)
_IN_CALL = Advice(
    "The library's {function}() gathers {name} until it returns.",
    "Call it on a part of the data at a time, or have each step return less.",
)
# These are faults in what is stored, and their advice holds wherever it is stored.
_OF_CONTENTS = (kinds.GRAPHS, kinds.VIEWS, kinds.ARRAY_VIEWS, kinds.SHARED_TENSORS)
_OF_CONTAINER = (kinds.TENSORS, kinds.OBJECTS, kinds.JOINED, kinds.REGISTRY)


def known_behaviour(group: HolderGroup, judged: Behaviour, run_length: RunLength) -> Behaviour:
    """What the catalogue knows of the growth overrules what was judged from the code."""
    if group.known is None:
        return judged
    entry, rise = group.known.entry, group.lead.rise
    if entry.growth is GrowthKind.NEVER_INTENDED:
        return Behaviour(never_intended=True)
    if entry.growth is GrowthKind.UNUSED and judged.expected_end:
        return Behaviour()
    # No epoch's end clears what a library keeps for the whole process, and a run of one epoch repeats no key later.
    waits = judged.expected_end is not None and not judged.expected_end.firm
    if waits and entry.is_global and run_length.only_epoch and rise.late_share >= thresholds.STEADY:
        return Behaviour(unbounded=True, outlived=rise.steps >= thresholds.UNABATED_STEPS)
    return judged


def for_holder(group: HolderGroup, kind: kinds.HolderKind, advice: Advice, where: Location | None) -> Advice:
    """`advice` is the template for a container of the user's, which must not be given for a library's."""
    path, nodes, known = group.lead.path, group.lead.nodes, group.known
    line = where.source if where else ""
    name, has_limit = typed(_without_elements(path), nodes, line), declared_bound(group.lead) is not None
    if known and (kind not in _OF_CONTENTS or known.entry.growth is GrowthKind.NEVER_INTENDED):
        owner = typed(path[: known.owner_depth], nodes, line)
        # A cached function or a queue with a limit needs a lower one, not a first one.
        if known.entry.growth is GrowthKind.KEPT or not has_limit:
            return _filled(known.entry.advice, name=name, owner=owner)
    elif kind in _OF_CONTAINER and not has_limit and (foreign := _for_library(path, nodes, name, line)):
        return foreign
    return advice.about(name, stored_value(where) if _stores_tensors(group) else "")


def for_graphs(advice: Advice, first: Position, last: Position) -> Advice:
    """`advice` says to turn autograd off. Each thread counts its own nodes, which shows where the graphs are made."""
    elsewhere = last.change_since(first, HOST.graph_nodes) == 0 and threading.active_count() > 1
    return (
        hidden.OTHER_THREAD.advice if elsewhere or threading.current_thread() is not threading.main_thread() else advice
    )


def typed(path: Path, nodes: list[Node], line: str) -> str:
    """The path as `line` spells it, such as `self.metric` for `Model.metric`, or else in full."""
    text = tree.expression(path, nodes[: len(path)])[0]
    parts = re.split(r"\.(?![^\[(]*[\])])", text)
    for start in range(len(parts)):
        word = re.match(r"\w*", parts[start])[0]  # type: ignore[index]
        # A word without a dot before it is a variable, which an attribute's name alone does not stand for.
        if word and (found := re.search(rf"(?<![\w.\])])((?:\w+\.){'+' if start else '*'}){word}\b", line)):
            return found[1] + ".".join(parts[start:])
    return text


def _for_library(path: Path, nodes: list[Node], name: str, line: str) -> Advice | None:
    root, named = path[0], [depth for depth, label in enumerate(path) if depth and label.startswith(".")]
    # The object to name is the first of the library's on the way, since the user has that one in hand.
    depths: list[int] = []
    for depth in reversed(named):
        owner = nodes[depth].owner
        if path[depth].startswith(".<"):
            if tree.is_users_code(owner):
                break
        elif not ownership.library_class(owner, path[depth][1:]):
            break
        depths.append(depth)
    if root.library and root.text != "dataset" and len(depths) == len(named):
        return _filled(_IN_CALL if root.scope else _IN_GLOBAL, name=name, function=root.scope and root.scope.name)
    if not depths:
        return None
    methods = ((depth, ownership.emptying_method(nodes[depth].owner, path[depth][1:])) for depth in depths)
    depth, method = next(((depth, method) for depth, method in methods if method), (depths[-1], None))
    cls = ownership.library_class(nodes[depth].owner, path[depth][1:])
    package = str(of_class(cls, "__module__")).partition(".")[0] if cls else ""
    return _filled(
        _WITH_METHOD if method else _WITHOUT_METHOD,
        name=name,
        owner=typed(path[:depth], nodes, line),
        cls=f"{package}'s {tree.class_name(cls)}" if cls else "a library's function",
        method=method,
    )


def _without_elements(path: Path) -> Path:
    while len(path) > 1 and path[-1] == tree.EVERY:
        path = path[:-1]
    return path


def _stores_tensors(group: HolderGroup) -> bool:
    """False if the elements are records, on which a tensor's method cannot be called."""
    element = group.lead.node.children.get(tree.EVERY)
    return element is None or is_a(element.example, (torch.Tensor, np.ndarray))


def _filled(advice: Advice, **names: object) -> Advice:
    return Advice(*(text.format(**names) for text in advice))
