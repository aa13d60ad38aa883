"""The loop that reaches every store of a holder such as `model[*].activations`."""

from __future__ import annotations

import torch

from leakcb.heap import tree
from leakcb.heap.objects import is_a
from leakcb.heap.tree import Node, Path
from leakcb.leaks.catalogue import ownership
from leakcb.leaks.holders import advising
from leakcb.leaks.holders.groups import HolderGroup
from leakcb.model.advice import Siblings

_ITERABLE = (dict, list, tuple, set)


def siblings_of(group: HolderGroup) -> Siblings | None:
    """None if there is one store, or if no loop over the stores can be written."""
    return _layers(group) or _elements(group)


def _layers(group: HolderGroup) -> Siblings | None:
    path, nodes = group.lead.path, group.lead.nodes
    layers = [depth for depth, node in enumerate(nodes) if is_a(node.example, torch.nn.Module)]
    if len(layers) < 2 or tree.EVERY in path[layers[-1] + 1 :] or tree.EVERY in path[: layers[0] + 1]:
        return None
    first, last = layers[0], layers[-1]
    layer = nodes[last].example
    labels = _labels(path, nodes, last)
    if not labels or "*" in labels:
        return None
    attribute = path[last + 1].removeprefix(".")
    alike = (node for _, node in nodes[first].descendants() if type(node.example) is type(layer))
    test = _of_class(layer)
    # A hook may give the attribute to layers of any class, and not to each layer of one.
    if attribute.isidentifier() and not ownership.is_declared(layer, attribute):
        alike = (node for _, node in nodes[first].descendants() if path[last + 1] in node.children)
        test = f"{attribute!r} in vars(m)"
    if sum(node.count for node in alike) < 2:
        return None
    return Siblings(f"{advising.in_statement(path[: first + 1], nodes)}.modules()", test, labels)


def _elements(group: HolderGroup) -> Siblings | None:
    path, nodes = group.lead.path, group.lead.nodes
    others = [each.path for each in group.paths if len(each.path) == len(path)]

    def varies(depth: int) -> bool:
        label = path[depth]
        return label == tree.EVERY or any(each[:depth] == path[:depth] and each[depth] != label for each in others)

    depths = [depth for depth in range(1, len(nodes)) if is_a(nodes[depth].owner, _ITERABLE) and varies(depth)]
    if not depths:
        return None
    among = ""
    start = 0
    for depth in depths:
        container = f"x{_labels(path[:depth], nodes, start)}" if among else advising.in_statement(path[:depth], nodes)
        elements = f"{container}.values()" if is_a(nodes[depth].owner, dict) else container
        among = f"[y for x in {among} for y in {elements}]" if among else elements
        start = depth
    labels = _labels(path, nodes, start)
    return None if "*" in among + labels else Siblings(among, _of_class(nodes[start].example), labels)


def _of_class(obj: object) -> str:
    return f"type(m).__name__ == {tree.class_name(obj)!r}"


def _typed(path: Path, nodes: list[Node], depth: int) -> str:
    return tree.expression(path[: depth + 1], nodes[: depth + 1])[0]


def _labels(path: Path, nodes: list[Node], depth: int) -> str:
    """From the object at this depth to the path's end."""
    start, whole = _typed(path, nodes, depth), _typed(path, nodes, len(path) - 1)
    return whole.removeprefix(start) if whole.startswith(start) else "".join(path[depth + 1 :])
