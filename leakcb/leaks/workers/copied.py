"""Finds the attribute of a data set that has so many Python objects that forked workers grow by reading them."""

from __future__ import annotations

from typing import NamedTuple

from leakcb.code import code_reading
from leakcb.code.bytecode.routine import Expr, Op
from leakcb.code.code_reading import Program
from leakcb.heap import tree
from leakcb.heap.roots import Name, Roots
from leakcb.heap.walk import Walk
from leakcb.leaks import thresholds
from leakcb.model.findings import Location

# Python objects that take less than this lie on too few pages to matter.
_LEAST_COPIED = thresholds.WORKER_SIZE / 32


class ManyObjects(NamedTuple):
    holder: str
    name: str
    location: Location | None
    size: float
    """How much reading them all makes one worker copy."""


def many_objects(program: Program, dataset: object) -> ManyObjects | None:
    """The outermost container with the most bytes in Python objects, whose reference counts a worker writes."""
    walk = Walk(Roots([(Name(tree.class_name(dataset), library=not tree.is_users(dataset)), dataset)]))
    sizes = {
        path: node.total.get(tree.PYTHON, 0)
        for path, node in walk.top.descendants()
        if tree.EVERY in node.children and tree.EVERY not in path
    }
    if max(sizes.values(), default=0) < _LEAST_COPIED:
        return None
    path = max(sizes, key=sizes.__getitem__)
    nodes = walk.top.along(path)
    name = code_reading.short_name(path, nodes)
    stores = program.search.stores(name)
    where = code_reading.likeliest(stores, lambda site: not site.routine.stores(Expr(Op.ATTRIBUTE, name)))
    # Whole pages are copied, with whatever lies between the objects.
    return ManyObjects(tree.render(path, nodes), name, where, 2 * tree.all_bytes(nodes[-1].total))
